"""The routes that clients call, on one built-in server with a model of each kind, behind a key."""

import base64
import gzip
import json
import re
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import openai
import pytest
import sentence_transformers
import transformers

import builtin
import harness
import models
from answers import assert_right
from builtin import AUTHORIZED, KEY, call
from paths import ROOT
from references import assert_close
from release import calls, test_release, user
from safeserve.hosts.builtin.client_routes import ROUTES
from sentence_models import from_sparse

QUERY, TEXTS = "where is my card", ["my card is lost", "the fee was late", "café 日本"]
APP, OTHER = "https://app.example.com", "https://other.example.com"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return builtin.save_one_of_each(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    home, flags = tmp_path_factory.mktemp("routes"), ("--compile=off", "--precision=float32", f"--cors-origin={APP}/")
    with builtin.serve(home, *folders.values(), *flags, env={"SAFESERVE_API_KEY": f"{KEY}\n"}) as server:
        yield server
    assert KEY not in server.log


@pytest.fixture(scope="module")
def embedder(folders):
    return sentence_transformers.SentenceTransformer(str(folders["embedder"]))


def test_teis_dense_routes(server, embedder):
    expected = embedder.encode(TEXTS)
    assert_close(call(server, "/embed", {"inputs": TEXTS, "truncate": True}).json(), expected.tolist())
    prompted = call(server, "/predictions/embedder/embed", {"inputs": QUERY, "prompt_name": "query"})
    assert_close(prompted.json(), embedder.encode([QUERY], prompt_name="query").tolist())
    body = {"inputs": {"source_sentence": QUERY, "sentences": TEXTS}, "model": "embedder"}
    assert_close(call(server, "/similarity", body).json(), (expected @ embedder.encode(QUERY)).tolist())


def test_teis_sparse_route(server, folders):
    expected = sentence_transformers.SparseEncoder(str(folders["sparse"])).encode(TEXTS).to_dense()
    assert from_sparse(call(server, "/embed_sparse", {"inputs": TEXTS}).json()) == pytest.approx(
        expected.numpy(), abs=1e-4
    )


def test_teis_predict(server, folders):
    scores = call(server, "/predict", {"inputs": QUERY}).json()
    assert len(scores) == 3
    assert_right(folders["classifier"], QUERY, scores[0])
    assert call(server, "/predict", {"inputs": [[QUERY], ["a"]]}).json()[0][0]["label"] == scores[0]["label"]
    refused = call(server, "/predict", {"inputs": 7})
    assert (refused.status, refused.json()["error_type"]) == (422, "Validation")


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank", "/"])
def test_reranking(server, folders, path):
    expected = sentence_transformers.CrossEncoder(str(folders["reranker"])).rank(QUERY, TEXTS)
    if "/v" in path:
        results = call(server, path, {"query": QUERY, "documents": TEXTS, "model": "reranker"}).json()["results"]
    else:
        results = call(server, path, {"query": QUERY, "texts": TEXTS}).json()
    assert_close([list(each.values()) for each in results], [[e["corpus_id"], float(e["score"])] for e in expected])


@pytest.mark.parametrize("name", ["classifier", "embedder", "generator"])
def test_tokenize(server, folders, name):
    text, tokenizer = "Héllo, 日本 unbelievable", transformers.AutoTokenizer.from_pretrained(folders[name])
    tokens = call(server, f"/tokenize?model={name}", {"inputs": text}).json()
    tokens = tokens if name == "generator" else tokens[0]  # TGI's list is flat, and TEI's is nested.
    assert [token["id"] for token in tokens] == tokenizer(text).input_ids
    assert all(token["text"] == text[token["start"] : token["stop"]] for token in tokens if not token["special"])
    bare = call(server, "/tokenize", {"model": name, "inputs": ["a", "b"], "add_special_tokens": False}).json()
    assert list(map(len, bare)) == [1, 1]
    assert call(server, "/tokenize", {"model": name, "inputs": "a", "parameters": {"max_new_tokens": 5}}).status == 200
    assert call(server, "/tokenize", {"model": name, "inputs": "a" * 200_001}).status == 413
    assert "truncate" in call(server, "/tokenize", {"model": name, "inputs": "a", "truncate": True}).message


def test_tokenize_puts_the_prompt_first(server):
    [tokens] = call(server, "/predictions/embedder/tokenize", {"inputs": "a", "prompt_name": "query"}).json()
    assert [token["text"] for token in tokens] == ["[CLS]", "query", ":", "a", "[SEP]"]


def test_tgis_routes(server, folders):
    body = {"inputs": QUERY, "parameters": {"max_new_tokens": 6, "details": True, "return_full_text": None}}
    reply = call(server, "/generate", body).json()
    ids = [token["id"] for token in reply["details"]["tokens"]]
    models.Reference(folders["generator"]).compare(QUERY, ids, reply["generated_text"], max_new_tokens=6)
    streamed = call(server, "/generate_stream", body)
    events = [json.loads(line.removeprefix(b"data:")) for line in streamed.body.splitlines() if line]
    assert streamed.headers["Content-Type"] == "text/event-stream"
    assert ([each["token"]["id"] for each in events], events[-1]["generated_text"]) == (ids, reply["generated_text"])
    body["parameters"]["return_full_text"] = True
    assert call(server, "/generate", body).json()["generated_text"] == QUERY + reply["generated_text"]


def test_openais_client_at_the_root(server, folders, embedder):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == sorted(folders)
    assert client.models.retrieve("sparse").id == "sparse"
    data = client.embeddings.create(input=TEXTS, model="embedder").data
    assert_close([each.embedding for each in data], embedder.encode(TEXTS).tolist())
    text = client.completions.create(prompt=f"{QUERY}\n", model="generator", max_tokens=5).choices[0].text
    chat = {"messages": [{"role": "user", "content": QUERY}], "model": "generator", "max_tokens": 5}
    assert client.chat.completions.create(**chat).choices[0].message.content == text
    assert (
        "".join(each.choices[0].delta.content for each in client.chat.completions.create(**chat, stream=True)) == text
    )
    with pytest.raises(openai.NotFoundError, match="The models are: classifier, embedder"):
        client.embeddings.create(input="a", model="text-embedding-3-small")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_the_hubs_client_at_the_root(server, embedder):
    client = huggingface_hub.InferenceClient(f"http://127.0.0.1:{server.port}", token=KEY)
    assert_close(client.feature_extraction(QUERY, normalize=True).tolist(), embedder.encode(QUERY).tolist())
    streamed = "".join(client.text_generation(QUERY, max_new_tokens=4, stream=True))
    assert client.text_generation(QUERY, max_new_tokens=4, stream=False, return_full_text=False) == streamed
    assert client.chat_completion([{"role": "user", "content": QUERY}], max_tokens=2).usage.completion_tokens == 2


@pytest.mark.parametrize("route", [each for each in ROUTES if each.roles], ids=lambda route: route.path)
def test_a_wrong_route_names_the_right_one(server, route):
    name, right = ("embedder", "/embed") if route.path == "/predict" else ("classifier", "/predict")
    reply = call(
        server, route.path, route.example | {"model": name} | ({"texts": []} if route.path == "/rerank" else {})
    )
    assert (reply.status in (400, 422), f"Post to {right}" in reply.message) == (True, True)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/invocations", {"inputs": "a"}, 400, "Several models fit"),
        ("/predictions/other", {"inputs": "a"}, 404, "The models are: classifier,"),
        ("/invocations", {"inputs": "a", "model": 7}, 400, "model must be a string"),
        ("/predictions/classifier", {"inputs": "a", "model": "embedder"}, 400, "Unknown parameter"),
        ("/predictions/classifier/predict", {"inputs": "a", "model": "embedder"}, 422, "The path names classifier"),
        ("/generate?n=2", {"inputs": "a"}, 400, "parameters in the body"),
        ("/embed?model=sparse", {"inputs": "a", "model": "embedder"}, 422, "two models"),
        ("/invocations?model=classifier&top_k=1&top_k=2", {"inputs": "a"}, 400, "given twice"),
        ("/v1/embeddings", {"inputs": "a"}, 400, "This body is for /embed"),
        ("/embed", b'{"inputs": "a"} {"inputs": "b"}', 422, "one JSON object"),
        ("/embed", b'{"inputs": "a", "inputs": "b"}', 422, "appears twice"),
        ("/embed", b"", 422, "empty"),
        ("/generate", {"inputs": ["a", "b"]}, 400, "one string"),
        ("/generate", {"inputs": "a", "stream": True}, 400, "/generate_stream streams"),
        ("/embeddings", {"input": "a"}, 404, "Did you mean /v1/embeddings?"),
        ("/embed", None, 405, "takes POST"),
        ("/models", {"model_name": "a", "url": "/tmp"}, 404, "no such route"),
    ],
)
def test_a_request_that_fits_no_model_or_route_is_told_why(server, path, body, status, cause):
    reply = call(server, path, body)
    assert (reply.status, cause in reply.message) == (status, True), reply


def test_every_way_of_naming_a_model(server, folders):
    for path, more in (
        ("/predictions/classifier", {}),
        ("/invocations?model=classifier", {}),
        ("/invocations?model_name=classifier", {}),
        ("/invocations", {"model": "classifier"}),
        ("/models/classifier/invoke", {"model": "classifier"}),
    ):
        assert_right(folders["classifier"], "café", call(server, path, {"inputs": "café"} | more).json()[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_clients_route_reads_a_body_as_the_others_do(server, encoding):
    body = {"inputs": "café \ud83d"}
    saved = '{"inputs": "café \\ud83d"}\r\n'.encode(encoding)
    as_curl = AUTHORIZED | {"Content-Type": "application/x-www-form-urlencoded"}
    assert call(server, "/embed", saved, headers=as_curl).json() == call(server, "/embed", body).json()


def test_the_key_guards_all_but_health(server):
    paths = call(server, "/openapi.json").json()["paths"]
    assert paths.keys() >= {route.path for route in ROUTES}
    for path in [*paths, "/", "/openapi.json", "/no-such-route"]:
        body = {"inputs": "a"} if "post" in paths.get(path, {}) else None
        for wrong in (
            {},
            {"Authorization": f"Bearer {KEY}x"},
            {"Authorization": "Basic é"},
            {"Authorization": "Bearer"},
        ):
            assert call(server, path, body, headers=wrong).status == (200 if path in ("/ping", "/health") else 401), (
                path
            )
    password = base64.b64encode(f"anyone:{KEY}".encode()).decode()
    for right in (f"bearer {KEY}", f"Basic {password}", KEY):
        assert call(server, "/v1/models", headers={"Authorization": right}).status == 200
    assert all("SAFESERVE_API_KEY" not in child.environ() for child in server.family()[1:])


def test_info_and_execution_parameters(server):
    about = call(server, "/info?model=classifier").json()
    assert (about["max_input_length"], about["model_type"]["classifier"]["label2id"]["card"]) == (64, 1)
    assert call(server, "/predictions/generator/info").json()["max_total_tokens"] == 64
    sizes = call(server, "/execution-parameters").json()
    largest = json.dumps({"inputs": "a"}).encode().ljust(sizes["MaxPayloadInMB"] * 2**20)
    assert (sizes["BatchStrategy"], call(server, "/predictions/classifier", largest).status) == ("MULTI_RECORD", 200)


def test_metrics_count_labels_and_scores_for_each_model_and_version(server):
    version = builtin.status(server, "classifier")["model_version"]
    own = {"ModelName": "classifier", "model_version": version}
    [best] = call(server, "/predictions/classifier", {"inputs": QUERY}).json()
    below = max(bound for bound in (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9) if bound < best["score"])

    def counts():
        labels = builtin.metric(server, "safeserve_labels_total", label=best["label"], **own)
        buckets = [builtin.metric(server, "safeserve_score_bucket", le=str(le), **own) for le in (below, "+Inf")]
        return [labels, *buckets, builtin.metric(server, "safeserve_texts_total", ModelName="embedder")]

    before = counts()
    call(server, "/predictions/classifier", {"inputs": [QUERY] * 3, "top_k": 3})
    assert [new - old for old, new in zip(before, counts(), strict=True)] == [3, 0, 3, 0]


def test_a_callers_request_id_is_kept_as_text(server):
    given = 'a b "c" <é> %s'
    reply = call(server, "/predictions/classifier", {"inputs": None}, headers=AUTHORIZED | {"X-Request-Id": given})
    assert reply.headers["X-Request-Id"] == given
    assert 'classifier: request a%20b%20"c"%20<%E9>%20%s failed with 400' in server.log


def test_callers_who_share_a_request_id_get_their_own_answers(server, folders):
    def post(text):
        return call(server, "/predictions/classifier", {"inputs": text}, headers=AUTHORIZED | {"X-Request-Id": "same"})

    with ThreadPoolExecutor(16) as pool:
        for text, reply in zip(texts := models.texts(64), list(pool.map(post, texts)), strict=True):
            assert_right(folders["classifier"], text, reply.json()[0])


def test_a_body_that_is_too_large_is_refused_before_it_is_read(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(f"POST /embed HTTP/1.1\r\nAuthorization: {KEY}\r\nContent-Length: {10**12}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), (KEY, 413)])
def test_a_caller_who_will_close_the_connection_sees_an_early_refusal(server, key, status):
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}/embed", bytes(30_000_000), {"Authorization": key})
    with pytest.raises(urllib.error.HTTPError, match=str(status)):
        urllib.request.urlopen(request)


def test_an_offer_of_http_2_is_declined_and_the_request_answered(server):
    offer = AUTHORIZED | {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    body, client = json.dumps({"inputs": QUERY}).encode(), harness.Client(server.port)
    for sent in (body, body.ljust(500_000), iter([body[:5], body[5:]])):
        assert client.send("POST", "/embed", sent, offer).body == call(server, "/embed", body).body


def test_openais_routes_give_every_client_openais_errors(server):
    for path, cause in (
        ("/v1/chat/completions", "takes a body like"),
        ("/predictions/generator/v1/chat/completions", "has no"),
        ("/v1/responses", "/v1/chat/completions"),
        ("/predictions/generator/v1/responses", "/v1/chat/completions"),
        ("/v1/moderations", "no such route"),
    ):
        assert cause in call(server, path, {}).json()["error"]["message"]
    assert call(server, "/v1/models", headers={}).json()["error"]["code"] == "unauthorized"
    assert isinstance(call(server, "/generate", {}).json()["error"], str)


def test_a_compressed_body_is_called_that(server):
    zipped = call(server, "/embed", gzip.compress(b"{}"), headers=AUTHORIZED | {"Content-Encoding": "gzip"})
    assert (zipped.status, "uncompressed" in zipped.message) == (415, True)


def test_a_listed_origin_may_call_and_a_password_is_no_key_for_other_pages(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed, other = (call(server, "/embed", None, "OPTIONS", asking | {"Origin": each}) for each in (APP, OTHER))
    assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"], other.status) == (200, APP, 400)
    refused = call(server, "/embed", {}, headers={"Origin": APP})
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (401, APP)
    password = {"Authorization": "Basic " + base64.b64encode(f":{KEY}".encode()).decode(), "Origin": OTHER}
    assert call(server, "/embed", {"inputs": "a"}, headers=password).status == 403


def test_tgis_routes_sample_as_tgi_does(server):
    def seed(path, agent="hf_hub/2.8.0", **parameters):
        body = {"inputs": "a", "model": "generator", "parameters": {"max_new_tokens": 1, "details": True, **parameters}}
        reply = call(server, path, body, headers=AUTHORIZED | {"User-Agent": agent}).json()
        return (reply if path == "/generate" else reply[0])["details"]["seed"]

    langchain = {"do_sample": False, "temperature": 0.8, "seed": 7}
    assert [seed(path, **langchain) for path in ("/generate", "/", "/invocations")] == [7, 7, None]
    assert seed("/", "curl", **langchain) is None
    assert [seed(path, temperature=1, seed=7) for path in ("/generate", "/invocations")] == [None, 7]


def test_slow_and_endless_senders_are_dropped(server):
    start = f"POST /embed HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n".encode()
    silent, in_headers, in_body, endless = (socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(4))
    in_headers.sendall(start)
    in_body.sendall(start + b"Content-Length: 100\r\n\r\n{")
    endless.sendall(start + b"X-Long: " + b"a" * 70_000)
    with silent, in_headers, in_body, endless:
        assert (endless.recv(12), in_body.recv(12)) == (b"HTTP/1.1 400", b"HTTP/1.1 408")
        assert (silent.recv(1), in_headers.recv(1)) == (b"", b"")


def test_endless_trailers_are_dropped(server):
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"POST /embed HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n")
        for _ in range(1000):
            connection.sendall(b"X-Long: " + b"a" * 60_000 + b"\r\n")


def test_a_chunked_body_is_read_up_to_the_limit(server):
    def post(size):
        chunks = [b'{"inputs": "a"}', *[b" " * 100_000] * (size // 100_000)]
        client = harness.Client(server.port)
        return client.send("POST", "/embed", iter(chunks), AUTHORIZED).status

    assert [post(0), post(1_000_000), post(7_000_000)] == [200, 200, 413]


@pytest.mark.parametrize(
    "model",
    [
        each if each in ("model.tar.gz", "models/generator") else pytest.param(each, marks=pytest.mark.slow)
        for each in calls.REQUESTS
    ],
)
def test_the_replies_are_those_of_the_release(model, tmp_path):
    with user.served(tmp_path, model, "--server=builtin") as port:
        test_release.assert_replies(port, model)


def test_the_readmes_example(tmp_path):
    serve, curl = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / "README.md").read_text())[4:6]
    with builtin.serve(tmp_path, *serve.split()[2:], "--compile=off") as server:
        output = subprocess.check_output(curl.replace("localhost:8080", f"127.0.0.1:{server.port}"), shell=True)
        assert call(server, "/predict", {"inputs": "A wonderful film."}).json()[0]["label"] == "POSITIVE"
    expected = sentence_transformers.SentenceTransformer(models.MINILM).encode("A wonderful film.")
    assert json.loads(output)["data"][0]["embedding"] @ expected > 0.999
