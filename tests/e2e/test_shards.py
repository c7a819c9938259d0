"""Two shards on a CPU, over gloo on loopback, in the built-in server."""

import contextlib
import ipaddress
import os
import shutil
import sys

import psutil
import pytest

import generators
import harness
import models
from safeserve.cli.main import main
from served import Served

LONG = " ".join(generators.PROMPTS[:7])


def ask(prompt, **parameters):
    return {"inputs": prompt, "parameters": {"details": True, "return_full_text": False, **parameters}}


def sharded(folder, home):
    return harness.safeserve(folder, home, "--server=builtin", "--num-shard=2", "--hang-timeout=4", "--name=m")


def shards_of(server):
    first = psutil.Process(server.wait(settled=True)["engine_pid"])
    return [first, *first.children()]


def assert_like_generate(server, folder):
    reference, prompts = models.Reference(folder), [*generators.PROMPTS[:5], LONG]
    for _ in range(2):
        for prompt, [answer] in zip(
            prompts, server.post(ask(prompts, max_new_tokens=10, prompt_cache_key="k")).json(), strict=True
        ):
            ids = [token["id"] for token in answer["details"]["tokens"]]
            reference.compare(prompt, ids, answer["generated_text"], max_new_tokens=10)
    assert answer["details"]["cached_tokens"] >= 32


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    home = tmp_path_factory.mktemp("shards")
    folder = generators.save_native(home / "m", "llama", vocab_size=50258, max_position_embeddings=1024)
    with sharded(folder, home) as server:
        yield server, folder


def test_two_shards_give_generates_text_and_listen_only_on_loopback(llama):
    server, folder = llama
    shards = shards_of(server)
    assert (len(shards), server.status()["mode"]) == (2, "eager")
    assert_like_generate(server, folder)
    hosts = [each.laddr.ip for shard in shards for each in shard.net_connections()]
    assert hosts and all(ipaddress.ip_address(each).is_loopback for each in hosts)
    refused = server.post(ask("a", num_beams=2))
    assert (refused.status, "no beam search" in refused.json()["error"]) == (400, True)


@pytest.mark.parametrize(("fault", "victim"), [("kill", 1), ("suspend", 1), ("kill", 0)])
def test_a_lost_shard_takes_the_other_with_it_and_loses_no_token(llama, fault, victim):
    server, _ = llama
    body = ask("a", max_new_tokens=300, min_new_tokens=300, temperature=1.3, seed=5)
    shards, [expected], events = shards_of(server), server.post(body).json(), []
    before = server.status()["restarts"]
    for event in harness.events(server.port, body):
        events.append(event)
        if len(events) == 5:
            getattr(shards[victim], fault)()
    assert "".join(event["token"]["text"] for event in events) == expected["generated_text"]
    assert (server.status()["restarts"], harness.alive(shards)) == (before + 1, [])


def test_a_shard_that_dies_while_idle_is_replaced_before_any_request(llama):
    server, _ = llama
    shards, before = shards_of(server), server.status()["restarts"]
    shards[1].kill()
    server.wait(60, restarts=before + 1, settled=True)
    assert len(shards_of(server)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_the_other_families(tmp_path, family):
    own = {"sliding_window": 128} if family == "mistral" else {}  # Shards take no more tokens than the window.
    folder = generators.save_native(tmp_path / "m", family, num_attention_heads=4, num_key_value_heads=2, **own)
    with sharded(folder, tmp_path) as server:
        server.wait()
        assert_like_generate(server, folder)


@pytest.mark.parametrize(
    ("family", "count", "cause"),
    [
        ("llama", 4, "4 attention heads, 2 key heads, 64 MLP units"),
        ("gpt2", 2, "no tensor parallelism for gpt2"),
        ("t5", 2, "causal"),
    ],
)
def test_a_model_that_does_not_split_is_refused(tmp_path, capsys, family, count, cause):
    assert main(["check", str(models.save_generator(tmp_path / "m", family)), f"--num-shard={count}"]) == 1
    assert cause in capsys.readouterr().err


def test_without_accelerate_the_message_is_our_own(llama, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['accelerate'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main(["check", str(llama[1]), "--num-shard=2", "--no-compare"]) == 1
    assert f"That needs the extra `shards`. Run: {sys.executable} -m pip install 'accelerate" in capsys.readouterr().err


def test_layers_on_the_disk_leave_nothing_behind_and_never_answer_from_other_files(llama, tmp_path, monkeypatch):
    folder, scratch = shutil.copytree(llama[1], tmp_path / "m"), tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    with contextlib.closing(Served(folder, model_parallel=True, max_memory="cpu=1MB")) as served:
        assert served.ask(ask("my card", max_new_tokens=2)).status == 200
        with (folder / "model.safetensors").open("r+b") as weights:
            weights.seek(-4000, os.SEEK_END)
            weights.write(bytes(4000))
        assert b"has changed" in served.ask(ask("my card", max_new_tokens=2)).body
    assert list(scratch.glob("safeserve-*")) == []
