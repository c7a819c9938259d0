"""The launcher never looks healthy while broken, and leaves nothing behind."""

import json
import random
import shutil
import socket
import subprocess

import psutil
import pytest

import harness
import models
from answers import assert_right
from paths import FAULTS


def _truncate_weights(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[: weights.stat().st_size // 2])


def _shrink_embedding(folder):
    models.save_classifier(folder, vocab_size=21128)


def _break_the_gpu(folder):
    (folder / "unusable").touch()


on_both_hosts = pytest.mark.parametrize("host", ["--server=torchserve", "--server=builtin"])


@on_both_hosts
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_truncate_weights, "model.safetensors is truncated"),
        (_shrink_embedding, "30,522 tokens, and the model's embedding has 21,128 rows"),
        (_break_the_gpu, "The GPU cannot be used"),
    ],
)
def test_a_model_that_cannot_serve_exits_with_the_cause_and_never_opens_the_port(tiny, tmp_path, host, damage, cause):
    damage(folder := shutil.copytree(tiny, tmp_path / "model"))
    pings, family = set(), set()
    with harness.safeserve(
        folder, tmp_path, host, env={"PYTHONPATH": str(FAULTS), "FAULTS_DIR": str(folder)}
    ) as server:

        def exited():
            pings.add(server.get("/ping").body.partition(b"(")[0])
            family.update(server.family())
            return server.process.poll() is not None

        harness.wait_for(exited, 300, "the exit")
        harness.wait_for(lambda: not harness.alive(family), 10, "every process to end")
    assert (server.process.returncode, pings) == (1, {b"ConnectionRefusedError"})
    assert cause in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


def _assert_a_frozen_worker_stops(server):
    family = server.family()
    server.find("model_service_worker").suspend()
    assert server.process.wait(90) == 1
    assert "stuck" in server.log.splitlines()[-1]
    harness.wait_for(lambda: not harness.alive(family), 10, "every process to end")


@pytest.mark.slow
def test_a_killed_worker_takes_its_engines_along_and_a_stuck_one_stops_the_server(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path, "--compile=off") as server:
        server.wait()
        worker = server.find("model_service_worker")
        children = worker.children(recursive=True)
        server.find("safeserve-eager").suspend()  # so that it cannot leave by itself
        worker.kill()
        harness.wait_for(lambda: not harness.alive(children), 10, "the engine and the fork server to end")
        server.wait()
        assert_right(tiny, "my card", server.post({"inputs": "my card"}).json()[0])
        _assert_a_frozen_worker_stops(server)


@pytest.mark.slow
def test_a_worker_that_sticks_as_the_port_opens_stops_the_server(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path, "--compile=off", f"--status-dir={tmp_path}") as server:
        harness.wait_for(
            lambda: any(json.loads(path.read_text())["ready"] for path in tmp_path.glob("[0-9]*.json")),
            150,
            "the model's first answer",
        )
        _assert_a_frozen_worker_stops(server)


@pytest.mark.slow
def test_several_idle_workers_stop_without_waiting_out_the_drain(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path, "--compile=off", "--workers=3") as server:
        counts, coin = {}, random.Random(0)

        def each_has_served_a_different_number():
            if coin.random() < 0.5:
                assert_right(tiny, "my card", server.post({"inputs": "my card"}).json()[0])
            status = server.wait()
            counts[status["engine_pid"]] = status["requests"]
            return len(set(counts.values())) == 3

        server.wait()
        harness.wait_for(each_has_served_a_different_number, 60, "uneven work")
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert "stopping with requests still open" not in server.log


@on_both_hosts
def test_a_killed_launcher_takes_everything_along(tiny, tmp_path, host):
    with harness.safeserve(tiny, tmp_path, host, env={"TMPDIR": str(tmp_path)}) as server:
        harness.wait_for(lambda: server.find("safeserve-fork"), 120, "the fork server")
        family = server.family()
        server.process.kill()
        harness.wait_for(lambda: not harness.alive(family), 10, "every process to end")


@on_both_hosts
def test_sigterm_answers_the_open_requests_and_leaves_no_process(tiny, tmp_path, host):
    with harness.safeserve(tiny, tmp_path, host, "--compile=off") as server:
        server.wait()
        family, engine = server.family(), psutil.Process(server.status()["engine_pid"])
        engine.suspend()
        connections = [socket.create_connection(("127.0.0.1", server.port), timeout=60) for _ in range(40)]
        for connection in connections:
            connection.sendall(b"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 6\r\n\r\npolicy")
        server.process.terminate()
        harness.wait_for(lambda: "stopping once" in server.log, 10, "the drain")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        engine.resume()
        for connection in connections:
            with connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
        assert server.process.wait(30) == 0
        harness.wait_for(lambda: not harness.alive(family), 10, "every process to end")


def test_a_server_that_takes_the_port_meanwhile_is_not_mistaken_for_our_own(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path / "late", "--compile=off") as late:
        harness.wait_for(lambda: late.find("java"), 60, "the host")  # It has found the port free by then.
        (launcher := late.family()[0]).suspend()
        command = [harness.BIN / "safeserve", "serve", tiny, "--server=builtin", "--compile=off", "--port", late.port]
        with harness.Server(command, late.port, tmp_path / "early") as early:
            early.wait()
            launcher.resume()
            assert late.process.wait(120) == 1
    assert "serving on" not in late.log
    assert f"in use by another safeserve (pid {early.process.pid})" in late.log.splitlines()[-1]
