"""Many models on the built-in server: a store, versions, evictions, broken neighbours, and SageMaker's routes."""

import contextlib
import itertools
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import builtin
import harness
import models
from answers import assert_right
from builtin import call
from paths import FAULTS
from safeserve.cli.main import main

TEXT = "where is my card"
ASK = {"inputs": TEXT}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Three classifiers that give different answers."""
    home = tmp_path_factory.mktemp("folders")
    return [models.save_classifier(home / f"m{place}", initializer_range=0.2 + 0.1 * place) for place in range(3)]


@pytest.fixture(scope="module")
def archives(folders, tmp_path_factory):
    """Their versions are 0, 1 and 2. They start in the mode native."""
    home = tmp_path_factory.mktemp("archives")
    for place, folder in enumerate(folders):
        assert (
            main(["package", str(folder), "-o", str(home / f"{place}.mar"), f"--model-version={place}", "--no-compare"])
            == 0
        )
    return [home / f"{place}.mar" for place in range(3)]


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@contextlib.contextmanager
def traffic(server, name):
    replies, stop = [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            replies.append(call(server, f"/predictions/{name}", ASK))

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            yield replies
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def assert_answers_as(folder, reply):
    assert reply.status == 200, reply
    assert_right(folder, TEXT, reply.json()[0])


@pytest.mark.slow
def test_ten_version_changes_under_load_lose_no_request_and_mix_no_versions(folders, archives, store, tmp_path):
    shutil.copyfile(archives[0], store / "intents.mar")
    with builtin.serve(tmp_path, "--model-store", store) as server:
        with traffic(server, "intents") as replies:
            for version in itertools.islice(itertools.cycle([1, 2, 0]), 10):
                shutil.copyfile(archives[version], store / "intents.mar")  # in place, as cp does it
                builtin.wait(server, "intents", model_version=str(version))
        harness.wait_for(lambda: len(harness.alive(server.family())) == 3, 20, "the old versions' processes to end")
        harness.wait_for(lambda: len(list(tmp_path.glob("safeserve-model-*"))) == 1, 20, "their copies to go")
        assert builtin.metric(server, "safeserve_requests_total", model_version="0", outcome="ok") > 0
        assert (
            builtin.metric(server, "safeserve_model_info")
            == builtin.metric(server, "safeserve_model_info", model_version="1")
            == 1
        )
    assert {reply.headers["X-Safeserve-Model"] for reply in replies} == {"0", "1", "2"}
    for reply in replies:
        assert_answers_as(folders[int(reply.headers["X-Safeserve-Model"])], reply)


def test_a_bad_version_leaves_the_old_one_serving_and_says_so(folders, archives, store, tmp_path):
    shutil.copyfile(archives[0], place := store / "intents.mar")
    with builtin.serve(tmp_path, "--model-store", store, "--compile=native,eager") as server:
        with traffic(server, "intents") as replies:
            place.write_bytes(archives[1].read_bytes()[:100_000])
            harness.wait_for(lambda: builtin.status(server, "intents")["update_error"], 60, "the refusal")
            psutil.Process(builtin.status(server, "intents")["engine_pid"]).kill()
            status = builtin.wait(server, "intents", restarts=1, mode="native")
        assert ("cannot be unpacked" in status["update_error"], status["model_version"]) == (True, "0")
        assert "intents: the new files are not served, and version 0 stays" in server.log
        assert (builtin.metric(server, "safeserve_model_failed"), call(server, "/ping").status) == (1, 200)
        shutil.copyfile(archives[1], place)
        builtin.wait(server, "intents", model_version="1", update_error=None)
    for reply in replies:
        assert_answers_as(folders[0], reply)


def test_models_come_and_go_with_their_files_and_the_ping_follows(folders, archives, store, tmp_path):
    with builtin.serve(tmp_path, "--model-store", store, "--compile=native,eager") as server:
        assert (call(server, "/ping").status, call(server, "/invocations", ASK).status) == (503, 404)
        (store / "README.txt").write_text("These are our models.")
        shutil.copyfile(archives[0], store / ".a.mar")
        shutil.copytree(folders[1], store / "b")
        harness.wait_for(lambda: call(server, "/ping").status == 200, 180, "the first model")
        assert [each["id"] for each in call(server, "/v1/models").json()["data"]] == ["b"]
        (store / ".a.mar").rename(store / "a.mar")
        builtin.wait(server, "a", state="unloaded")
        assert "Several models fit" in call(server, "/predict", ASK).message
        assert_answers_as(folders[0], call(server, "/predictions/a", ASK))

        shutil.copyfile(archives[2], store / "b.mar")
        harness.wait_for(lambda: "have one name" in server.log, 30, "the complaint")
        assert_answers_as(folders[1], call(server, "/predictions/b", ASK))
        shutil.rmtree(store / "b")
        builtin.wait(server, "b", model_version="2")
        for path in store.glob("*.mar"):
            path.unlink()
        harness.wait_for(lambda: len(harness.alive(server.family())) == 1, 30, "the processes to end")
        assert (call(server, "/ping").status, call(server, "/predictions/a", ASK).status) == (503, 404)


def test_the_least_recently_used_model_is_evicted_and_comes_back_as_it_was_proven(folders, archives, store, tmp_path):
    names = [f"m{place}" for place in range(9)]
    for name, archive in zip(names, itertools.cycle(archives)):
        shutil.copyfile(archive, store / f"{name}.mar")
    with builtin.serve(tmp_path, "--model-store", store, "--memory-limit=870MiB") as server:
        for name in names:
            call(server, "/predictions/m0", ASK)
            assert call(server, f"/predictions/{name}", ASK).status == 200
        states = [builtin.status(server, name)["state"] for name in names]
        assert (states[:2], states[-1]) == (["serving", "unloaded"], "serving")
        assert states[1:] == sorted(states[1:], reverse=True)
        assert server.memory()[1] * 1e6 < 870 * 2**20

        (store / "m1.mar").write_bytes(b"not an archive")
        harness.wait_for(lambda: builtin.status(server, "m1")["update_error"], 60, "the refusal")
        with ThreadPoolExecutor(9) as pool:
            replies = pool.map(lambda name: call(server, f"/predictions/{name}", ASK), names * 3)
            for folder, reply in zip(itertools.cycle(folders), replies):
                assert_answers_as(folder, reply)
        assert builtin.metric(server, "safeserve_requests_total", ModelName="m1", outcome="ok") == 4


def test_a_broken_frozen_or_crashing_model_harms_no_other(folders, archives, tmp_path):
    broken = shutil.copytree(folders[0], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    exits = shutil.copytree(folders[0], tmp_path / "exits")
    (exits / "code").mkdir()
    (exits / "code/hooks.py").write_text("def input_fn(body, content_type):\n    raise SystemExit(3)\n")
    named = (f"good={archives[0]}", f"frozen={archives[1]}", broken, "--max-open-requests=8", exits)
    with builtin.serve(tmp_path, *named) as server, traffic(server, "good") as replies:
        refused = call(server, "/predictions/broken", ASK)
        assert (refused.status, str(broken / "model.safetensors") in refused.message) == (503, True)
        assert builtin.status(server, "broken")["state"] == "failed"
        assert "SystemExit" in call(server, "/predictions/exits", ASK).message

        (engine := psutil.Process(builtin.status(server, "frozen")["engine_pid"])).suspend()
        with ThreadPoolExecutor(8) as pool:
            waiting = [pool.submit(call, server, "/predictions/frozen", ASK) for _ in range(8)]
            builtin.wait(server, "frozen", open_requests=8)
            assert (call(server, "/predictions/frozen", ASK).status, call(server, "/ping").status) == (429, 200)
            engine.kill()
        for each in waiting:
            assert_answers_as(folders[1], each.result())
    for reply in replies:
        assert_answers_as(folders[0], reply)


OWN_FILES = """
import pathlib, sys
here = pathlib.Path(__file__).parent
sys.path.append(str(here / "lib"))
import beside, below

def output_fn(prediction, accept):
    return beside.NAME + below.NAME + (here / "lib/name.txt").read_text()
"""
STUCK = "import time\ndef input_fn(body, content_type):\n    time.sleep(600)\n"


def with_hooks(archive, folder, text):
    shutil.unpack_archive(archive, folder.with_name("unpacked"), "zip")
    code = folder.with_name("unpacked").joinpath("model").rename(folder) / "code"
    (code / "lib").mkdir(parents=True)
    (code / "hooks.py").write_text(text)
    return code


def test_each_models_hooks_keep_their_own_files(archives, tmp_path):
    for name in "ab":
        code = with_hooks(archives[0], tmp_path / name, OWN_FILES)
        for path in ("beside.py", "lib/below.py"):
            (code / path).write_text(f"NAME = {name!r}")
        (code / "lib/name.txt").write_text(name)
    with builtin.serve(tmp_path, tmp_path / "a", tmp_path / "b") as server:
        (code / "lib/name.txt").write_text("changed")
        assert [call(server, f"/predictions/{name}", ASK).body for name in "ab"] == [b"aaa", b"bbb"]


def test_hooks_that_never_return_hold_neither_memory_nor_the_exit(archives, tmp_path):
    with_hooks(archives[0], tmp_path / "stuck", STUCK)
    with_hooks(archives[0], tmp_path / "importing", "import time\ntime.sleep(600)\ninput_fn = None\n")
    (store := tmp_path / "store").mkdir()
    large = b'{"inputs": "a"}'.ljust(6_000_000)
    flags = ("--model-store", store, "--request-timeout=4", "--hang-timeout=3")
    with builtin.serve(tmp_path, tmp_path / "stuck", *flags) as server:
        assert (call(server, "/predictions/stuck", ASK).status, call(server, "/ping").status) == (504, 503)
        for _ in range(6):
            assert harness.Client(server.port, timeout=0.5).post(large, "/predictions/stuck").status == 0
        (tmp_path / "importing").rename(store / "importing")
        shutil.copyfile(archives[1], store / "good.mar")
        harness.wait_for(lambda: call(server, "/predictions/good", large).status == 200, 30, "the other model")
        assert "did not load within 4 s" in call(server, "/predictions/importing", ASK).message
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_changes_under_a_tight_limit_and_a_lost_copy_fail_no_request(folders, archives, store, tmp_path):
    for name in "abc":
        shutil.copyfile(archives[0], store / f"{name}.mar")
    with builtin.serve(tmp_path, "--model-store", store, "--memory-limit=650MiB") as server:
        for name in "cba":
            assert_answers_as(folders[0], call(server, f"/predictions/{name}", ASK))
        for name in "ab":
            shutil.copyfile(archives[1], store / f"{name}.mar")
        for name in "ab":
            builtin.wait(server, name, model_version="1", update_error=None)
        assert "no memory" not in server.log
        assert builtin.status(server, "c")["state"] == "unloaded"
        harness.wait_for(lambda: len(list(tmp_path.glob("safeserve-model-*"))) == 3, 20, "the old copies to go")
        for copy in tmp_path.glob("safeserve-model-*"):
            shutil.rmtree(copy)
        assert_answers_as(folders[0], call(server, "/predictions/c", ASK))


def test_an_engine_starts_while_thousands_of_connections_are_open(folders, archives, store, tmp_path):
    """The fork server then gets descriptors that select() refuses."""
    for name in "ab":
        shutil.copyfile(archives[0], store / f"{name}.mar")
    with builtin.serve(tmp_path, "--model-store", store) as server, contextlib.ExitStack() as held:
        holder = "import socket, sys; held = [socket.create_connection(('127.0.0.1', {})) for _ in range(600)]; input()"
        for _ in range(2):
            child = subprocess.Popen([harness.BIN / "python", "-c", holder.format(server.port)], stdin=subprocess.PIPE)
            held.callback(child.communicate, b"\n")
        harness.wait_for(lambda: server.family()[0].num_fds() > 1200, 9, "the connections")
        assert_answers_as(folders[0], call(server, "/predictions/b", ASK))
        assert builtin.status(server, "b")["mode"] == "native"


def test_the_ping_fails_without_an_engine_and_the_server_ends_if_none_can_start(tiny, tmp_path):
    env = {"PYTHONPATH": str(FAULTS), "FAULTS_DIR": str(tmp_path)}
    with builtin.serve(tmp_path, tiny, "--server=builtin", "--compile=off", "--precision=float32", env=env) as server:
        assert call(server, "/ping").status == 200
        (tmp_path / "unusable").touch()
        psutil.Process(server.status()["engine_pid"]).kill()
        harness.wait_for(lambda: server.get("/ping").status == 503, 30, "the ping to fail")
        assert server.process.wait(180) == 1
    assert "The GPU cannot be used" in server.log.splitlines()[-1]


def test_the_ping_fails_during_a_drain_while_requests_are_still_answered(folders, archives, tmp_path):
    with builtin.serve(tmp_path, f"m={archives[0]}", "--server=builtin") as server:
        (engine := psutil.Process(server.status()["engine_pid"])).suspend()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(call, server, "/invocations", ASK)
            server.wait(30, open_requests=1)
            server.process.terminate()
            harness.wait_for(lambda: call(server, "/health").status == 503, 10, "the ping to fail")
            assert call(server, "/").status == 503
            engine.resume()
        assert_answers_as(folders[0], waiting.result())
        assert server.process.wait(30) == 0
    assert not list(tmp_path.glob("safeserve-model-*"))


def test_sagemakers_multi_model_routes(folders, archives, tmp_path):
    root = tmp_path / "models"
    for place in range(9):
        shutil.unpack_archive(archives[place % 3], root / str(place) / "model", "zip")
    (root / "link").symlink_to(folders[0])
    (root / "empty").mkdir()
    env = {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BASE_DIR": str(tmp_path)}

    def load(name, url=None):
        return call(server, "/models", {"model_name": name, "url": str(url or root / name / "model")})

    with builtin.serve(tmp_path, "--memory-limit=870MiB", env=env) as server:
        assert (call(server, "/ping").status, call(server, "/models").json()) == (200, {"models": []})
        assert call(server, "/models/1/invoke", ASK).status == 404
        assert [load("1").status, load("1").status] == [200, 409]
        assert_answers_as(folders[1], call(server, "/models/1/invoke", ASK))
        described = {"modelName": "1", "modelUrl": str(root / "1/model")}
        assert (call(server, "/models/1").json(), call(server, "/models").json()) == (
            described,
            {"models": [described]},
        )
        for outside in (folders[0], root / "link", root / ".." / "..", root, "s3://bucket/model.tar.gz"):
            assert "must be a path under" in load("other", outside).message
        assert load("long", root / ("a" * 300)).status == 404
        assert (load("missing").status, "no config.json" in load("other", root / "empty").message) == (404, True)

        refused = next(str(place) for place in range(2, 9) if load(str(place)).status == 507)
        assert builtin.status(server, "1")["state"] == "serving"  # Only SageMaker evicts.
        engine = psutil.Process(builtin.status(server, "1")["engine_pid"])
        assert [call(server, "/models/1", method="DELETE").status for _ in range(2)] == [200, 404]
        harness.wait_for(lambda: not harness.alive([engine]), 2, "its engine to end")
        call(server, "/models/2", method="DELETE")
        assert load(refused).status == 200
