"""Other people's clients at the built-in server's root, a fuzzer on its OpenAPI file, and its page in browsers."""

import json
import os
import subprocess

import pytest
import sentence_transformers

import browsers
import builtin
import models
import other_clients
from builtin import KEY, call
from other_clients import QUERY, TEXTS
from paths import ROOT
from references import assert_close

pytestmark = pytest.mark.clients

BIN = ROOT / ".venv-clients/bin"
QUIET = {"HAYSTACK_TELEMETRY_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return builtin.save_one_of_each(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Its store is empty at first."""
    ((home := tmp_path_factory.mktemp("clients")) / "store").mkdir()
    return home


@pytest.fixture(scope="module")
def server(folders, home):
    """Its compiler is missing, so that the ladders have causes to show."""
    flags = ("--precision=float32", f"--api-key={KEY}", "--model-store=store")
    with builtin.serve(home, *folders.values(), *flags, env={"CC": "/missing", "CXX": "/missing"}) as server:
        yield server


def run(name, server, script=other_clients):
    command = [BIN / "python", script.__file__, name, f"http://127.0.0.1:{server.port}", KEY]
    return json.loads(subprocess.check_output(command, env=os.environ | QUIET, cwd=server.home, timeout=300))


@pytest.mark.parametrize("name", ["langchain", "llama_index", "haystack", "cohere"])
def test_a_client_gets_the_librarys_answers(server, folders, name):
    ranked = sentence_transformers.CrossEncoder(str(folders["reranker"])).rank(QUERY, TEXTS)
    ranks = [[TEXTS[each["corpus_id"]], float(each["score"])] for each in ranked]
    chat = call(server, "/v1/completions", {"prompt": f"{QUERY}\n", "max_tokens": 5}).json()["choices"][0]["text"]
    expected = {
        "embeddings": sentence_transformers.SentenceTransformer(str(folders["embedder"])).encode(TEXTS).tolist(),
        "sparse": call(server, "/embed_sparse", {"inputs": QUERY}).json()[0],
        "ranks": ranks,
        "old ranks": ranks,
        "chats": [chat, chat],
        "structured": "bool",
    }
    found = run(name, server)
    assert len(found) >= 2
    assert_close(found, {key: expected[key] for key in found})


def test_the_jdks_client_gets_the_same_answer_as_any_other(server):
    body, url = json.dumps({"inputs": TEXTS}), f"http://127.0.0.1:{server.port}/embed"
    replies = subprocess.check_output(["java", ROOT / "tests/support/JavaClient.java", url, KEY, body], timeout=120)
    assert replies.splitlines() == [call(server, "/embed", body.encode()).body] * 2


def test_schemathesis_finds_no_5xx(server):
    checks = "not_a_server_error,response_schema_conformance"
    options = ["--checks", checks, "--max-examples=100", "--seed=1", "-H", f"Authorization: Bearer {KEY}"]
    command = [BIN / "schemathesis", "run", f"http://127.0.0.1:{server.port}/openapi.json", *options]
    done = subprocess.run(command, cwd=server.home, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:]
    for name in ("classifier", "embedder", "sparse", "reranker", "generator"):  # It did get past the checks of a body.
        assert builtin.metric(server, "safeserve_requests_total", ModelName=name, outcome="ok") > 20
    assert builtin.metric(server, "safeserve_restarts_total") == 0


def test_the_page_gives_each_task_a_form_and_a_readable_answer(server, folders, home):
    models.save_classifier(home / "store/tagger", head="TokenClassification", id2label={0: "B-A", 1: "B-B"})
    builtin.wait(server, "tagger", state="unloaded")
    seen = run("tasks", server, browsers)
    assert (seen["injected"], seen["elsewhere"], seen["complaints"], seen["too wide"]) == (0, [], [], [])
    chat = [{"role": "user", "content": QUERY}]
    answer = call(server, "/v1/chat/completions", {"messages": chat}).json()["choices"][0]["message"]["content"]
    assert seen["chat"] == [QUERY, answer]
    ranks = call(server, "/rerank", {"query": QUERY, "texts": TEXTS}).json()
    assert seen["ranks"] == [text for each in ranks for text in (TEXTS[each["index"]], f"{each['score']:.3f}")]
    assert ("32 numbers" in seen["embedding"], "were cut" in seen["embedding"]) == (True, True)
    scores = call(server, "/predictions/classifier", {"inputs": browsers.LIKE_JSON, "top_k": 5}).json()
    assert seen["labels"] == [text for each in scores for text in (each["label"], f"{each['score']:.3f}")]
    assert (
        json.loads(subprocess.check_output(seen["curl"], shell=True, env=os.environ | {"SAFESERVE_API_KEY": KEY}))
        == scores
    )
    assert (seen["explained"], seen["directions"]) == (f"😀 {browsers.HOSTILE}", ["ltr", "rtl"])
    assert (seen["entities"] > 0, seen["after a late reply"], "The JSON object" in seen["refusal"]) == (True, "", True)
    for name in folders:
        [card], status = [each for each in seen["cards"] if each.startswith(name)], builtin.status(server, name)
        causes = [each["cause"] for each in status["attempts"] if each["cause"]]
        assert causes
        assert [
            each for each in (status["model_version"], f"{status['mode']} on cpu", *causes) if each not in card
        ] == []


def test_the_page_says_what_is_wrong(server):
    seen = run("troubles", server, browsers)
    for state, words in {
        "frozen": "Not answering",
        "stopped": "Not reachable",
        "key": "Reload the page",
        "empty": "has no models",
        "reasons": "compile is off",
    }.items():
        assert words in seen[state]["text"], state
        assert seen[state]["stale"] == (state in ("frozen", "stopped", "key"))
    assert "it is too far off" in seen["reasons"]["text"]


def test_firefox_signs_in_with_the_key(server):
    assert run("firefox", server, browsers) == {"prompts": 1, "outcome": "Answered"}
