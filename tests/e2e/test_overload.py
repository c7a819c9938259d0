"""What an on-call engineer would try on `safeserve serve`: too much traffic, callers who leave, and lost processes."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import drill
import harness
import models
from answers import assert_all_right, assert_right
from harness import free_port
from paths import FAULTS

REFUSALS = {"torchserve": (503, 507), "builtin": (429,)}
HOOKS = """
import json

def input_fn(body, content_type, context):
    ticket = json.loads(body)
    context.ticket = context.system_properties["ticket"] = ticket["id"]
    context.set_response_header(0, "X-Ticket", ticket["id"])
    context.set_response_header(0, 7, "a name that is no text")
    context.set_response_header(0, "X-Long", "a" * 10_000)
    return {"inputs": ticket["texts"]}

def output_fn(prediction, accept, context):
    return [context.ticket, context.system_properties["ticket"], context.get_request_header(0, "X-Sent")]
"""


def exchange(server, body, path="/invocations", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"} | headers)
        reply = connection.getresponse()
        return reply, json.load(reply)


def metrics_port(server):
    return int(harness.wait_for(lambda: re.search(r":(\d+)/metrics", server.log), 30, "the log line")[1])


def metric(server, name, label=""):
    server.status()  # An idle worker hands over its counts with a request.
    lines = harness.Client(metrics_port(server)).send("GET", "/metrics").body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)


def outcomes(server, outcome):
    """Once the host has all the counts so far."""
    served = server.status()["requests"]
    harness.wait_for(lambda: metric(server, "safeserve_request_seconds_count") == served, 20, "the metrics")
    time.sleep(0.2)  # The other lines of the same update follow it.
    return metric(server, "safeserve_requests_total", outcome)


@contextlib.contextmanager
def paused_engine(server):
    (engine := psutil.Process(server.status()["engine_pid"])).suspend()
    try:
        yield
    finally:
        engine.resume()


@pytest.fixture(scope="module", params=REFUSALS)
def host(request):
    return request.param


@pytest.fixture(scope="module")
def server(host, tiny, tmp_path_factory):
    """With the heap that TorchServe gets in a container of 2 GB."""
    home, env = tmp_path_factory.mktemp("overload"), {"_JAVA_OPTIONS": "-Xmx256m"}
    with harness.safeserve(tiny, home, f"--server={host}", "--compile=off", "--hang-timeout=120", env=env) as server:
        server.wait()
        yield server


def test_a_burst_of_large_bodies_is_answered_or_refused_and_the_server_lives(server, host, tiny):
    engine, texts = server.status()["engine_pid"], ["my card " * 14_700] * 50
    replies = drill.burst(server.port, 30, json.dumps({"inputs": texts}).encode())
    statuses = Counter(reply.status for reply in replies)
    assert statuses.keys() <= {200, *REFUSALS[host]}
    assert statuses[200] >= 5
    assert_right(tiny, texts[0][:999], next(each for each in replies if each.status == 200).json()[0])
    assert server.status()["engine_pid"] == engine


def test_a_refusal_comes_at_once_with_retry_after_and_is_counted_and_logged(server, host):
    status = REFUSALS[host][0]
    body, before = {"inputs": ["my card " * 14_700] * 50}, outcomes(server, "overloaded")
    with ThreadPoolExecutor(5) as pool, paused_engine(server):
        admitted = [pool.submit(server.post, body) for _ in range(5)]
        server.wait(60, open_requests=5)
        reply, error = exchange(server, body)
    assert (reply.status, error["type"], reply.getheader("Retry-After").isdecimal()) == (status, "overloaded", True)
    assert [each.result().status for each in admitted] == [200] * 5
    harness.wait_for(lambda: metric(server, "safeserve_requests_total", "overloaded") == before + 1, 20, "the count")
    assert f"{reply.getheader('x-request-id')} failed with {status} overloaded" in server.log


def test_hundreds_of_patient_callers_are_all_answered(server, tiny):
    with harness.load(server.port, 300, models.texts(50)) as calls:
        with paused_engine(server):
            server.wait(60, open_requests=300)
            time.sleep(1)
        harness.wait_for(lambda: len(calls) > 1500, 120, "answers")
    assert_all_right(tiny, calls)


def test_the_work_of_callers_who_left_is_dropped_and_counted(server, tiny):
    before = outcomes(server, "abandoned")
    with ThreadPoolExecutor(1) as pool, paused_engine(server):
        connections = [socket.create_connection(("127.0.0.1", server.port), timeout=60) for _ in range(30)]
        for connection in connections:
            connection.sendall(b"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\ncard")
        server.wait(30, open_requests=30)
        patient = pool.submit(server.post, {"inputs": "refund"})
        server.wait(30, open_requests=31)
        for connection in connections:
            connection.close()
        server.wait(10, open_requests=1)
    assert_right(tiny, "refund", patient.result().json()[0])
    harness.wait_for(lambda: metric(server, "safeserve_requests_total", "abandoned") == before + 30, 20, "the count")


def test_a_parameter_in_the_url_applies(server):
    reply = server.post(b"inputs\na\nb", "/invocations?top_k=3", {"Content-Type": "text/csv"})
    assert [len(each) for each in reply.json()] == [3, 3]
    error = server.post({"inputs": "a"}, "/invocations?trace=1").json()["error"]
    assert re.fullmatch(r'Unknown parameter.* Got: "trace"\.', error)


def test_openais_client_shows_the_cause_of_an_error(server):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/predictions/tiny/v1", api_key="dummy")
    with pytest.raises(openai.BadRequestError, match='has no "inputs"') as caught:
        client.embeddings.create(input="a", model="m")
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "invalid_input")


def test_only_the_announced_ports_can_be_reached(server, host):
    def listeners():
        found = [
            each.laddr for member in server.family() for each in member.net_connections() if each.status == "LISTEN"
        ]
        return found if len(found) == (1 if host == "builtin" else 4) else None  # The two for gRPC open last.

    reached = set()
    for address in harness.wait_for(listeners, 30, "the listeners"):
        assert address.ip.removeprefix("::ffff:").startswith("127.")
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", address.port), timeout=5):
            reached.add(address.port)
    assert reached == {server.port, metrics_port(server)}


def test_a_port_that_another_server_has_for_its_metrics_is_explained(server, tiny):
    command = [harness.BIN / "safeserve", "serve", tiny, "--server=torchserve", f"--port={metrics_port(server)}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"another safeserve (pid {server.process.pid})" in done.stderr
    assert "--metrics-port" in done.stderr


def test_a_full_temporary_folder_is_named(tiny):
    with_a_small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8k tmpfs /mnt && TMPDIR=/mnt exec "$@"',
        "-",
    ]
    if subprocess.run([*with_a_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private mount")
    command = [
        *with_a_small_disk,
        harness.BIN / "safeserve",
        "serve",
        tiny,
        "--server=torchserve",
        f"--port={free_port()}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert re.search("has 8 kB free.* TMPDIR", done.stderr)


def test_what_the_jvm_says_on_its_standard_output_is_shown(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path, env={"_JAVA_OPTIONS": "-Xms1k -Xmx1k"}) as server:
        assert server.process.wait(60) == 1
    assert "TorchServe says: Too small" in server.log


@pytest.mark.parametrize("name", ["torchserve", "mms", "builtin"])
def test_each_request_has_a_context_of_its_own_in_the_hooks(tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "code").mkdir()
    (folder / "code/hooks.py").write_text(HOOKS)

    def call(number):
        ticket = {"id": str(number), "texts": models.texts(1 + 40 * (number % 3))}
        reply, body = exchange(server, ticket, **{"X-Sent": str(number)})
        return [*body, reply.getheader("X-Ticket")]

    with (
        harness.safeserve(folder, tmp_path, "--compile=off", f"--server={name}") as server,
        ThreadPoolExecutor(8) as pool,
    ):
        server.wait()
        assert list(pool.map(call, range(200))) == [[str(number)] * 4 for number in range(200)]


def test_the_proven_model_outlives_its_files_its_engine_and_its_worker(tiny, tmp_path):
    folder, other = shutil.copytree(tiny, tmp_path / "m"), models.save_classifier(tmp_path / "o", initializer_range=0.5)

    def answer():
        reply, body = exchange(server, {"inputs": "my card"})
        return body, reply.getheader("X-Safeserve-Model")

    with harness.safeserve(folder, tmp_path, "--compile=off", "--precision=float32") as server:
        server.wait()
        before = answer()
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        assert answer() == before
        drill.kill(drill.Target(server))
        assert answer() == before
        shutil.rmtree(folder)
        server.wait(30, restarts=1)
        time.sleep(1.5)  # A worker writes its counts down once a second.
        server.find("model_service_worker").kill()
        status = server.wait()
        assert answer() == before
        assert status["model_version"] == before[1]
        harness.wait_for(lambda: metric(server, "safeserve_model_info", before[1]) == 1, 20, "the metric")


def test_a_new_worker_refuses_other_files_under_the_same_version(tiny, tmp_path):
    """A model in the Hub's cache is read in place, as a large one is."""
    folder = shutil.copytree(tiny, tmp_path / "models--a--b/snapshots/c")
    (folder / "safeserve-archive.json").write_text('{"model": {"modelVersion": "7"}}')
    other = models.save_classifier(tmp_path / "other", initializer_range=0.5)
    with harness.safeserve(folder, tmp_path, "--compile=off") as server:
        assert server.wait()["model_version"] == "7"
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        server.find("model_service_worker").kill()
        assert server.process.wait(120) == 1
    assert "files have changed since it was proven" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_a_killed_worker_is_logged_and_counted(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path, "--compile=off") as server:
        server.wait()
        for count in (1, 2):
            (worker := server.find("model_service_worker")).kill()
            harness.wait_for(lambda: f"the worker with pid {worker.pid} died" in server.log, 10, "the log line")
            status = server.wait()
            assert (status["restarts"], status["worker_restarts"]) == (count, count)
            for name in ("safeserve_restarts_total", "safeserve_worker_restarts_total"):
                harness.wait_for(lambda: metric(server, name) == count, 20, name)  # noqa: B023


@pytest.mark.slow
def test_a_replacement_that_spins_is_replaced_in_turn(tiny, tmp_path):
    env = {"PYTHONPATH": str(FAULTS), "FAULTS_DIR": str(tmp_path)}
    with harness.safeserve(
        tiny, tmp_path, "--compile=off", "--precision=float32", "--hang-timeout=5", env=env
    ) as server:
        server.wait()
        (tmp_path / "spin").touch()
        drill.kill(drill.Target(server))
        assert_right(tiny, "my card", server.post({"inputs": "my card"}).json()[0])
    assert "it kept running, and timed out" in server.log


@pytest.mark.parametrize("name", ["torchserve", "mms", "builtin"])
def test_sigterm_under_traffic_that_never_stops_answers_all_that_it_admits(tiny, tmp_path, name):
    with harness.safeserve(tiny, tmp_path, "--compile=off", f"--server={name}") as server:
        server.wait()
        with harness.load(server.port, 32, models.texts(50)) as calls:
            harness.wait_for(lambda: len(calls) > 100, 60, "traffic")
            server.process.terminate()
            assert server.process.wait(40) == 0
    assert {call.response.status for call in calls} <= {200, 503, 0}
    refusals = [call for call in calls if call.response.status == 503]
    assert {call.response.json()["message"] for call in refusals} == {"The server is stopping. Try again in 1 s."}
    closed_at = min(call.ended for call in refusals)
    admitted = [call for call in calls if call.started < closed_at and call.response.status != 503]
    assert_all_right(tiny, admitted)
