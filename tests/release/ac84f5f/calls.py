"""What the manual at ac84f5f shows, beyond the first release's."""

from shlex import split

from release.calls import CHAT, A, B, ask, call

KEY = "a-key"
SETTINGS = {
    "threshold": "0.5",
    "calibration": "true",
    "max_open_requests": "64",
    "max_open_bytes": "10000000",
    "stream_timeout": "100",
    "prefix_cache": "true",
    "num_shard": "1",
}
SETTING_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]

_FILE = "m f.csv --text-column t --pair-column p --encoding cp1252 --delimiter ; --no-quotes"
_GATES = "--min-accuracy 0.9 --min-macro-f1 0.9 --max-calibration-error 0.1 --max-accuracy-drop 0.1 --no-worse"
_ACCOUNT = "--subnets a,b --security-groups c --network-isolation --kms-key k --tag a=b --env a=b"
COMMAND_LINES = [
    split("serve a b=c --server builtin --model-store s --memory-limit 4GiB --api-key k"),
    [*split("serve m --ssl-certfile c.pem --ssl-keyfile k.pem"), *SETTING_FLAGS],
    split(f"predict {_FILE} -o o.csv -p top_k=2 --ray auto"),
    split(f"eval {_FILE} --label-column l --against old --report r.html --json {_GATES}"),
    split(f"calibrate {_FILE} --label-column l --accuracy 0.95"),
    split("check m --no-compare --compile native,eager"),
    split("package m -o m.mar --no-compare"),
    split("versions s3://b/models --json"),
    split(f"deploy m --name n --update --alarm a --canary-seconds 300 --image 2.1.0 {_ACCOUNT}"),
    split("deploy --name n --rollback"),
    split("deploy m --serverless --memory-mb 3072 --max-concurrency 5"),
    split("deploy s3://b/models --multi-model"),
]

# The built-in server gets these, under stored/ of the first release, and the calibrated model as `router`.
SERVED = ["embedder", "reranker", "generator"]
ROUTES = [
    ("/predictions/router", call({"id": "T-17", "inputs": A})),
    ("/predictions/router", ask([{"id": 7, "text": A}, B], threshold=0.99, top_k=2)),
    ("/predictions/router", call(f"id,text\n1,{A}\n2,{B}\n", "text/csv", Accept="text/csv")),
    ("/invocations?model=router&top_k=2", call({"inputs": A})),
    ("/explanations/router", call({"inputs": A})),
    ("/predictions/router/predict", call({"inputs": A})),
    ("/embed", call({"inputs": [A]})),
    ("/v1/embeddings", call({"model": "embedder", "input": A, "dimensions": 2})),
    ("/similarity", call({"inputs": {"source_sentence": A, "sentences": [A, B]}})),
    ("/predictions/embedder/tokenize", call({"inputs": A})),
    ("/rerank", call({"query": A, "texts": [A, B]})),
    ("/v2/rerank", call({"model": "reranker", "query": A, "documents": [A, B], "top_n": 1})),
    ("/generate", ask(A, max_new_tokens=3, details=True)),
    ("/generate_stream", ask(A, max_new_tokens=2)),
    ("/v1/completions", call({"model": "generator", "prompt": A, "max_tokens": 3, "temperature": 0})),
    ("/v1/chat/completions", call({"model": "generator", "messages": CHAT, "max_tokens": 3, "temperature": 0})),
    ("/predictions/nobody", call({"inputs": A})),
]
REPORTS = ["/v1/models", "/v1/models/router", "/predictions/router/info", "/execution-parameters"]
