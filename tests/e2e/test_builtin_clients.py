"""Other people's clients at the built-in server's root, a fuzzer on its OpenAPI file, and its page in Chromium."""

import json
import os
import subprocess

import pytest
import sentence_transformers

import builtin
import other_clients
from answers import assert_right
from builtin import KEY, call
from other_clients import HOSTILE, QUERY, TEXTS
from paths import ROOT
from references import assert_close

pytestmark = pytest.mark.clients

BIN = ROOT / ".venv-clients/bin"
QUIET = {"HAYSTACK_TELEMETRY_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return builtin.save_one_of_each(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    """Its compiler is missing, so that the ladders have causes to show."""
    home, flags = tmp_path_factory.mktemp("clients"), ("--precision=float32", f"--api-key={KEY}")
    with builtin.serve(home, *folders.values(), *flags, env={"CC": "/missing", "CXX": "/missing"}) as server:
        yield server


def run(name, server):
    command = [BIN / "python", other_clients.__file__, name, f"http://127.0.0.1:{server.port}", KEY]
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


def test_schemathesis_finds_no_5xx(server):
    checks = "not_a_server_error,response_schema_conformance"
    options = ["--checks", checks, "--max-examples=100", "--seed=1", "-H", f"Authorization: Bearer {KEY}"]
    command = [BIN / "schemathesis", "run", f"http://127.0.0.1:{server.port}/openapi.json", *options]
    done = subprocess.run(command, cwd=server.home, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:]
    for name in ("classifier", "embedder", "sparse", "reranker", "generator"):  # It did get past the checks of a body.
        assert builtin.metric(server, "safeserve_requests_total", ModelName=name, outcome="ok") > 20
    assert builtin.metric(server, "safeserve_restarts_total") == 0


def test_the_page_shows_each_model_and_keeps_text_as_text(server, folders):
    seen = run("browser", server)
    assert (seen["injected"], seen["elsewhere"], seen["complaints"]) == (0, [], [])
    assert seen["explained"].endswith(f": 😀 {HOSTILE}")
    generated, refused, classified = seen["replies"]
    assert json.loads(generated)[0]["generated_text"].startswith(HOSTILE)
    assert HOSTILE[:10] in refused
    assert_right(folders["classifier"], QUERY, json.loads(classified)[0])
    for name, card in zip(sorted(folders), seen["cards"], strict=True):
        status = builtin.status(server, name)
        assert card.startswith(name)
        assert status["model_version"] in card
        assert f"{status['mode']} on cpu" in card
        causes = [each["cause"] for each in status["attempts"] if each["cause"]]
        assert causes
        assert [each for each in causes if each not in card] == []
