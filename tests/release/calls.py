"""What a user of version 0.1.0 could type and send."""

from shlex import split

SETTINGS = {
    "compile": "off",
    "wait_for_compile": "true",
    "precision": "float32",
    "device": "cpu",
    "threads": "1",
    "workers": "1",
    "batch_tokens": "128",
    "cache_dir": "cache",
    "task": "text-generation",
    "profile": "pipeline",
    "trust_remote_code": "false",
    "truncate": "true",
    "preload": "true",
    "compile_timeout": "100",
    "hang_timeout": "60",
    "request_timeout": "120",
    "start_timeout": "300",
    "max_body_bytes": "100000",
    "max_reply_bytes": "100000",
    "max_texts": "100",
    "max_text_chars": "10000",
    "max_windows": "8",
    "max_new_tokens": "4",
    "max_input_tokens": "20",
    "max_total_tokens": "30",
    "max_batch_prefill_tokens": "16",
    "max_batch_total_tokens": "200",
    "model_parallel": "false",
    "max_memory": "cpu=1GiB",
    "status_dir": "status",
}
SETTING_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
OTHER_SERVERS_VARIABLES = {
    "HF_TASK": "text-generation",
    "HF_TRUST_REMOTE_CODE": "false",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "1",
    "MAX_INPUT_TOKENS": "20",
    "MAX_TOTAL_TOKENS": "30",
    "MAX_BATCH_PREFILL_TOKENS": "16",
    "MAX_BATCH_TOTAL_TOKENS": "200",
}
TASKS = (
    "auto text-classification zero-shot-classification text-ranking feature-extraction sentence-similarity "
    "token-classification question-answering fill-mask text-generation text2text-generation summarization translation "
    "translation_en_to_de sentiment-analysis sequence-classification sentence-ranking rerank sentence-embeddings "
    "embeddings ner"
)
CHOICES = {
    "task": TASKS,
    "precision": "auto float32 bfloat16 float16 int16 int8 fp32 bf16 fp16",
    "device": "auto cpu cuda gpu",
    "profile": "auto pipeline hub tei torchserve",
    "compile": "auto on off eager aot default reduce-overhead max-autotune cuda-graphs aot,eager my_module:backend",
}

_LOAD = "--clients 1 --seconds 1 --max-error-rate 1% --max-p99-ms 5"
_DEPLOY = (
    "deploy m --name n --role r --bucket s3://b --region r --image i --cuda 12.1 --instance-type t "
    "--ami al2-ami-sagemaker-inference-gpu-2 "
    f"--instance-count 1 --max-instances 2 --target-invocations 5 --dry-run {_LOAD}"
)
COMMAND_LINES = [
    ["serve"],
    ["serve", "--server", "mms"],
    [*split("serve m --server torchserve --port 1 --bind ::1 --name n --metrics-port 2"), *SETTING_FLAGS],
    ["check", "m", "--json", "--wait-for-compile", "--truncate", "--preload", *SETTING_FLAGS],
    split("doctor --json --no-run --instance-type t --image i --ami al2-ami-sagemaker-inference-gpu-2"),
    split("doctor --instance t --sm 75 --driver 535 --torch 2.1.0 --triton 2.1.0"),
    split("explain - --json"),
    [*split("package m -o m.mar --output m.mar --model-version 2 --compiled"), *SETTING_FLAGS],
    split("push m.mar s3://b --name n --version 2 --presign --group g --image i --region r"),
    [*split(_DEPLOY), "--texts", "t.csv", *SETTING_FLAGS],
    [*split(_DEPLOY), "--body", "b.json"],
    split("teardown n --bucket b --region r"),
    split(f"loadtest u --requests 1 -H a:b --header a:b --region r --json --texts t.csv {_LOAD}"),
    split("loadtest u --body b.json"),
]

LOG = "2024-05-01T10:00:00 RuntimeError: Triton Error [CUDA]: device kernel image is invalid\n"
HOOKS = """import json


def input_fn(body, content_type):
    return {"inputs": json.loads(body)["question"]}


def output_fn(prediction, accept, context):
    return {"intent": prediction[0]["label"], "model": context.model_name}
"""

A, B = "where is my card", "the fee is late"
LONG = "my card " * 60
CHAT = [{"role": "system", "content": "help"}, {"role": "user", "content": A}]
_LINES, _CSV, _TEXT = "application/jsonlines", "text/csv", "text/plain"
_FORM = (
    f'--x\r\nContent-Disposition: form-data; name="data"\r\n\r\n{A}\r\n'
    '--x\r\nContent-Disposition: form-data; name="parameters"\r\n\r\n{"top_k": 2}\r\n--x--\r\n'
)


def call(body, content_type="application/json", encoding="utf-8", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return {"body": body, "encoding": encoding, "headers": {"Content-Type": content_type, **headers}}


def ask(inputs, **parameters):
    return call({"inputs": inputs, "parameters": parameters})


_FORMATS = [
    ask(A),
    ask([A, B], top_k=2),
    ask([]),
    ask(LONG),
    call({"text": A}),
    call([A, B]),
    call(f'{{"inputs": "{A}"}}\r\n\r\n"{B}"\r\n', _LINES),
    call(f'{{"inputs": "{A}"}}', _TEXT),
    call(f"{A}\n", _TEXT),
    call(f"{A}\n{B}\n", _CSV, Accept=_CSV),
    call(f"Report\r\nid;text\r\n1;{A}\r\n2;{B}\r\n", _CSV, "utf-8-sig", Accept=_LINES),
    call(f"inputs\r\n{A}\r\n", _CSV, "utf-16"),
    call({"inputs": A}, "application/json; charset=utf-8", "utf-16"),
    call({"inputs": A}, "application/json; charset=utf-16", "utf-16-be"),
    call("café card", "text/plain; charset=windows-1252", "cp1252"),
    call("café card", "text/plain; charset=ISO-8859-1", "latin-1"),
    call("data=where+is+my+card", "application/x-www-form-urlencoded"),
    call(_FORM, "multipart/form-data; boundary=x"),
    call({"inputs": A}, X_Safeserve_Profile="hub"),
    call({"inputs": A}, X_Amzn_SageMaker_Custom_Attributes="profile=tei"),
    call({"inputs": A}, User_Agent="hf_hub/1.2.0"),
    call('{"inputs": '),
    ask(None),
    call({"inputs": None}, X_Safeserve_Profile="tei"),
    ask(A, colour=1),
    ask(LONG, truncate=False),
    ask([A] * 51),
    call({"query": A, "texts": [B]}),
    call({"inputs": A}, Accept="image/png"),
    call(A, "application/x-npy"),
]
# By what is served, under stored/.
REQUESTS = {
    "intents.mar": _FORMATS,
    "model.tar.gz": [call({"question": A}), call({"inputs": A})],
    "models/classifier": [
        ask([A, [A, B]], top_k=None),
        ask({"text": A, "text_pair": B}, return_all_scores=True, function_to_apply="none"),
        ask(LONG, max_length=8, truncation_direction="left", padding=True, batch_size=2),
        ask(A, candidate_labels=["card", "fee"], hypothesis_template="the {}", multi_label=True),
        call({"inputs": A, "candidate_labels": "card, fee"}, X_Safeserve_Profile="hub"),
        call(A, _TEXT, X_Safeserve_Profile="torchserve"),
    ],
    "models/reranker": [
        call({"query": A, "texts": [A, B], "return_text": True}),
        call({"query": A, "texts": [A, B], "raw_scores": True, "top_k": 1}),
        call({"text_pairs": [[A, B]]}),
    ],
    "models/embedder": [
        ask(A),
        ask([A, B], normalize=True, dimensions=3, prompt="my "),
        call({"inputs": [A]}, Accept=_CSV),
        call({"inputs": A}, X_Safeserve_Profile="tei"),
        call({"input": [A, B], "model": "m", "dimensions": 2, "encoding_format": "float"}),
        call({"inputs": {"source_sentence": A, "sentences": [A, B]}}),
    ],
    "models/tagger": [
        ask(A),
        ask([A], aggregation_strategy="simple", ignore_labels=[], stride=2),
        call({"inputs": A}, Accept=_CSV),
        call(A, _TEXT, X_Safeserve_Profile="torchserve"),
    ],
    "models/reader": [
        ask({"question": A, "context": B}),
        call({"question": A, "context": B, "top_k": 2, "max_answer_len": 2, "handle_impossible_answer": True}),
        call(f"question,context\n{A},{B}\n", _CSV),
    ],
    "models/filler": [ask("my [MASK] is late", top_k=2), ask("my [MASK] is [MASK]", targets=["card", "fee"])],
    "models/generator": [
        ask(A, max_new_tokens=4),
        ask([A, B], max_new_tokens=3, return_full_text=False, details=True, repetition_penalty=1.5),
        ask(A, max_new_tokens=4, temperature=0.8, top_k=5, seed=3, num_return_sequences=2),
        ask(A, max_new_tokens=4, num_beams=2, bad_words_ids=[[5], [6, 7]], stop=["fee"]),
        ask(LONG, max_new_tokens=2),
        call({"inputs": A, "max_new_tokens": 3}, Accept=_TEXT),
        call({"inputs": A, "max_new_tokens": 3, "stream": True}),
        call({"prompt": A, "model": "m", "max_tokens": 3}),
        call({"messages": CHAT, "model": "m", "max_tokens": 3}),
        call({"messages": CHAT, "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}),
        call({"messages": CHAT, "max_tokens": 0}),
    ],
    "models/summarizer": [ask([A, B], max_new_tokens=3)],
}
FLAGS = {"models/summarizer": ["--task=summarization"], "model.tar.gz": ["--server=mms"]}
