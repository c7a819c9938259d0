"""What an on-call engineer would try on the built-in server: too many callers, lost files, pauses and lost workers."""

import contextlib
import json
import resource
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import builtin
import crowds
import drivers
import harness
import models
from answers import assert_all_right, assert_right
from builtin import call
from harness import free_port
from paths import FAULTS

TEXT = "where is my card"
ASK = {"inputs": TEXT}


@pytest.fixture(scope="module")
def server(archive, tmp_path_factory):
    """It may have 1,024 files open. Its store has a model `c`, which has not been loaded."""
    home, port = tmp_path_factory.mktemp("crowded"), free_port()
    (home / "store").mkdir()
    shutil.copyfile(archive, home / "store/c.mar")
    command = ["prlimit", "--nofile=1024", harness.BIN / "safeserve", "serve", f"a={archive}", f"b={archive}"]
    command += ["--model-store=store", f"--port={port}", "--hang-timeout=4"]
    with harness.Server(command, port, home, {"TMPDIR": str(home)}) as server:
        harness.wait_for(lambda: "serving on" in server.log, 120, "the port")
        yield server
    assert "Traceback" not in server.log


@contextlib.contextmanager
def callers(server, count, sent=b""):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    with contextlib.ExitStack() as held:
        connections = [
            held.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(count)
        ]
        for connection in connections:
            with contextlib.suppress(OSError):  # It has been closed to make room.
                connection.sendall(sent)
        yield connections
    harness.wait_for(lambda: builtin.status(server, "a")["open_requests"] == 0, 60, "their work to be dropped")


@contextlib.contextmanager
def paused_engine(server, name):
    (engine := psutil.Process(builtin.status(server, name)["engine_pid"])).suspend()
    try:
        yield engine
    finally:
        with contextlib.suppress(psutil.Error):
            engine.resume()


def assert_answers(server, tiny, name, size=0):
    body = json.dumps(ASK | {"model": name}).encode().ljust(size)
    for path in (f"/predictions/{name}", "/invocations"):
        reply = call(server, path, body)
        assert reply.status == 200, reply
        assert_right(tiny, TEXT, reply.json()[0])


@pytest.mark.parametrize("sent", [b"", crowds.message("/predictions/a", b"", length=100)], ids=["idle", "stalled"])
def test_more_connections_than_descriptors_keep_out_no_caller_and_no_engine(server, tiny, sent):
    before = builtin.wait(server, "b", mode="native")
    with callers(server, 1074, sent):
        psutil.Process(before["engine_pid"]).kill()
        for name in "abc":
            assert_answers(server, tiny, name)
    builtin.wait(server, "b", 60, mode="native", restarts=before["restarts"] + 1)  # A status is up to a tick old.
    assert "runs in the mode eager" not in server.log


def test_one_models_open_requests_leave_connections_for_another(server, tiny):
    with paused_engine(server, "a"), callers(server, 900, crowds.message("/predictions/a", b'"card"')):
        assert_answers(server, tiny, "b")
        assert "share of the server's connections" in call(server, "/predictions/a", ASK).message


@pytest.mark.parametrize("path", ["/predictions/a", "/invocations"])
def test_a_length_that_is_only_declared_takes_no_room(server, tiny, path):
    with callers(server, 17, crowds.message(path, b"", length=6_000_000)):
        for name in "ab":
            assert_answers(server, tiny, name, 6_000_000)


def test_chunked_bodies_count_as_what_they_are(server):
    body = json.dumps(ASK).encode().ljust(83_000)
    head = b"POST /predictions/a HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with callers(server, 10, b"%s%x\r\n%s\r\n" % (head, len(body), body)) as connections:
        call(server, "/ping")
        for connection in connections:
            connection.sendall(b"0\r\n\r\n")
        assert [connection.recv(12) for connection in connections] == [b"HTTP/1.1 200"] * 10


def test_one_models_large_bodies_take_neither_anothers_bytes_nor_its_parsing(server, tiny):
    large = crowds.message("/predictions/a", b'{"inputs": "card"}\n' * 299_000, "application/jsonlines")
    with callers(server, 5, large), callers(server, 1, large) as [sixth]:
        assert sixth.recv(12) == b"HTTP/1.1 429"
        assert_answers(server, tiny, "b", 6_000_000)
        assert_answers(server, tiny, "a", 2000)
        assert builtin.status(server, "a")["open_requests"] < 5, "the others were still being parsed"


def test_a_pause_of_the_whole_server_is_nobodys_fault(server, tiny):
    before = builtin.wait(server, "a", mode="native")
    with ThreadPoolExecutor(1) as pool, paused_engine(server, "a"):
        waiting = pool.submit(call, server, "/predictions/a", ASK)
        builtin.wait(server, "a", open_requests=1)
        (own := server.family()[0]).suspend()
        time.sleep(6)
        own.resume()
        time.sleep(0.5)
    assert_right(tiny, TEXT, waiting.result().json()[0])
    assert builtin.status(server, "a")["engine_pid"] == before["engine_pid"]


def test_an_update_that_the_disk_had_no_room_for_is_tried_again(server, archive, tiny):
    assert_answers(server, tiny, "c")
    own, before = server.family()[0], builtin.status(server, "c")["engine_pid"]
    usual = own.rlimit(psutil.RLIMIT_FSIZE)
    own.rlimit(psutil.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        shutil.copyfile(archive, server.home / "store/c.mar")
        harness.wait_for(lambda: builtin.status(server, "c")["update_error"], 30, "the failure")
    finally:
        own.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert builtin.wait(server, "c", 60, update_error=None)["engine_pid"] != before


def test_files_in_the_store_that_cannot_serve_say_why_before_anyone_asks(server, archive):
    store = server.home / "store"
    (store / "cut.mar").write_bytes(archive.read_bytes()[:50_000])
    for name in ("twice.mar", "a.mar"):
        shutil.copyfile(archive, store / name)
    (store / "twice").mkdir()
    assert "cannot be unpacked" in builtin.wait(server, "cut", 30, state="failed")["error"]
    assert "have one name" in builtin.wait(server, "twice", 30, state="failed")["error"]
    assert "the command line has a model of its name" in call(server, "/v1/models").json()["warnings"][0]
    assert [builtin.metric(server, f"safeserve_{name}") for name in ("model_failed", "store_warnings")] == [2, 1]
    (store / "twice").rmdir()
    builtin.wait(server, "twice", 60, state="serving")


def test_a_copy_that_a_cleaner_has_removed_is_made_again_but_only_of_the_same_model(archive, tiny, tmp_path):
    shutil.unpack_archive(archive, tmp_path / "unpacked", "zip")
    folder = tmp_path / "unpacked/model"

    def clean():
        for copy in tmp_path.glob("safeserve-model-*"):
            shutil.rmtree(copy)

    with builtin.serve(tmp_path, f"a={folder}", f"b={archive}", "--memory-limit=100MB") as server:
        for name in "abab":  # Each evicts the other.
            clean()
            assert_answers(server, tiny, name)
        models.save_classifier(folder, initializer_range=0.5)
        clean()
        assert "files have changed since it was proven" in call(server, "/predictions/a", ASK).message


def test_workers_share_the_weights_and_the_requests_and_losing_one_stops_no_other(archive, tiny, tmp_path):
    with builtin.serve(tmp_path, archive, "--server=builtin", "--workers=2") as server:
        engines = [psutil.Process(each["engine_pid"]) for each in server.wait(settled=True)["workers"]]
        mapped = [{each.path for each in engine.memory_maps() if "/cache" in each.path} for engine in engines]
        assert mapped[0] == mapped[1] != set()
        with harness.load(server.port, 8, models.texts(50)) as calls:
            for place, engine in enumerate(engines):
                engine.suspend()
                harness.wait_for(lambda: server.status()["workers"][place]["open_requests"], 10, "work")  # noqa: B023
                before = len(calls)
                harness.wait_for(lambda: len(calls) > before + 200, 15, "the other's answers")  # noqa: B023
                engine.kill()
                assert [each["mode"] for each in server.wait(settled=True, restarts=place + 1)["workers"]] == [
                    "native"
                ] * 2
    assert_all_right(tiny, calls)


def test_each_gpu_gets_a_worker_and_one_that_cannot_start_again_hands_its_requests_over(tiny, tmp_path):
    env = drivers.fake_driver(tmp_path, 75, "580.1", 13000) | {"CUDA_VISIBLE_DEVICES": "0,1"}
    env |= {"PYTHONPATH": str(FAULTS), "FAULTS_DIR": str(tmp_path)}
    with builtin.serve(tmp_path, tiny, "--server=builtin", "--compile=off", "--precision=float32", env=env) as server:
        pids = [each["engine_pid"] for each in server.wait(settled=True)["workers"]]
        assert [(tmp_path / f"gpu-{index}").read_text() for index in range(2)] == list(map(str, pids))
        (tmp_path / "unusable").touch()
        (first := psutil.Process(pids[0])).suspend()
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(call, server, "/invocations", ASK)
            server.wait(30, open_requests=1)
            first.kill()
            assert_right(tiny, TEXT, call(server, "/invocations", ASK).json()[0])
        assert_right(tiny, TEXT, held.result().json()[0])
        assert server.status()["workers"][0]["error"] is None
        harness.wait_for(lambda: builtin.metric(server, "safeserve_workers_failed") == 1, 120, "it to give up")
        assert "The GPU cannot be used" in server.status()["workers"][0]["error"]
        assert call(server, "/ping").status == 200
