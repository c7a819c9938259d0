"""`safeserve serve` with the README's SetFit model, on TorchServe and on the built-in server."""

import contextlib
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
import hosts
import models
import references
from answers import assert_all_right, assert_right
from paths import ROOT

TEXTS = ["How to create policy?", "Send me the PDF.", *models.texts(40)]
SECRET = "xyzzy-4111"


@pytest.fixture(
    scope="module",
    params=["torchserve native", "builtin native", pytest.param("torchserve aot", marks=pytest.mark.slow)],
)
def way(request):
    return request.param.split()


@pytest.fixture(scope="module")
def host(way):
    return way[0]


@pytest.fixture(scope="module")
def mode(way):
    return way[1]


@pytest.fixture(scope="module")
def cache_dir(way, tmp_path_factory):
    return tmp_path_factory.mktemp("cold-cache")


@pytest.fixture(scope="module")
def first_start(host, mode, demo, cache_dir, tmp_path_factory):
    with contextlib.ExitStack() as running:
        home, flags = tmp_path_factory.mktemp("serve"), (f"--server={host}", f"--compile={mode}")
        with hosts.held_back(mode, cache_dir, home) as env:
            server = running.enter_context(harness.safeserve(demo, home, *flags, "--cache-dir", cache_dir, env=env))
            harness.wait_for(lambda: server.get("/ping").status or server.process.poll(), 300, "the port")
            before = server.status()
        with harness.load(server.port, 2, TEXTS) as calls:
            after = server.wait(settled=True)
            count = len(calls)
            harness.wait_for(lambda: len(calls) > count + 50, 60, "answers after the switch")
        yield server, before, after, calls


@pytest.fixture
def server(first_start):
    server, _, settled, _ = first_start
    yield server
    assert server.status()["engine_pid"] == settled["engine_pid"]


def curl(server, *arguments):
    command = ["curl", "-sS", "-w", "\n%{http_code}", f"http://127.0.0.1:{server.port}/predictions/demo", *arguments]
    body, _, status = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.rpartition(b"\n")
    return harness.Response(int(status), body)


def test_it_answers_while_it_compiles_and_the_switch_drops_nothing(first_start, mode, demo):
    _, before, after, calls = first_start
    assert (before["mode"], before["settled"]) == ("eager", False)
    assert (after["mode"], after["layout"], after["restarts"]) == (mode, "packed" if mode == "native" else "padded", 0)
    assert_all_right(demo, calls)


def test_a_second_start_reaches_the_compiled_mode_without_compiling(server, host, mode, demo, cache_dir, tmp_path):
    # A compiler that gives its version, which is part of the cache's key, and refuses all work.
    (tmp_path / "g++").write_text('#!/bin/sh\n[ "$1" = --version ] && exec /usr/bin/g++ --version\nexit 1\n')
    (tmp_path / "g++").chmod(0o755)
    flags = [f"--server={host}", f"--compile={mode}", "--wait-for-compile", "--cache-dir", cache_dir]
    with harness.safeserve(demo, tmp_path, *flags, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}) as again:
        status = again.wait()
        assert (status["mode"], status["attempts"][0]["cached"]) == (mode, True)
        assert_right(demo, TEXTS[0], again.post({"inputs": TEXTS[0]}).json()[0])


@pytest.mark.parametrize(
    ("body", "content_type", "texts"),
    [
        (b'{"inputs": "a \\ud83d b"}', "application/json", ["a \ufffd b"]),
        (b'{"inputs": []}', "application/json", []),
        (b'{"inputs": ""}', "application/json", [""]),
        (b'["I love it", "I hate it"]', "application/json", ["I love it", "I hate it"]),
        (b"my policy\r\nthe file\r\n", "text/csv", ["my policy", "the file"]),
        (b'inputs\n"thanks, I got through"\n', "text/csv; charset=utf-8", ["thanks, I got through"]),
        (b'\xef\xbb\xbf{"inputs": "my policy"}', "application/json", ["my policy"]),
        (b'{"inputs": "my policy"}', "Application/JSON; Charset=UTF-8", ["my policy"]),
        (b'{"inputs": "ma\xf1ana"}', "application/json; charset=iso-8859-1", ["mañana"]),
    ],
)
def test_odd_requests_get_right_answers(server, demo, body, content_type, texts):
    answers = server.post(body, headers={"Content-Type": content_type}).json()
    for text, answer in zip(texts, answers, strict=True):
        assert_right(demo, text, answer)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b'{"inputs": "blue shirt}', 400, "not valid JSON"),
        (b'{"inputs": "ma\xf1ana"}', 400, "not valid UTF-8"),
        ({"inputs": None}, 400, "inputs must be a string"),
        ({"inputs": 7}, 400, "inputs must be a string"),
        ({"inputs": [["a"]]}, 400, "inputs[0] must be a string"),
        ({"inputs": ["a", None]}, 400, "inputs[1] must be a string"),
        ({"inputs": "a", "parameters": {"colour": 1}}, 400, "colour"),
        ({"inputs": ["a", "word " * 300], "truncate": False}, 400, "inputs[1] has 302 tokens, and the limit is 256"),
        ({"inputs": "a" * 7_000_000}, 413, "max_body_bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_a_4xx_that_names_the_cause(server, body, status, cause):
    reply = server.post(body)
    assert reply.status == status
    assert cause in reply.json()["error"]


@pytest.mark.parametrize("repeats", [300, 100_000])
def test_a_long_text_is_cut_and_the_reply_says_so(server, demo, repeats):
    [answer] = server.post({"inputs": "my policy " * repeats}).json()
    assert answer["truncated"] is True
    assert_right(demo, "my policy " * 300, answer)


def test_five_thousand_lines_get_a_line_each(server, demo):
    lines = [("policy", "file")[number % 7 == 0] for number in range(5000)]
    body = "".join(json.dumps({"inputs": text}) + "\r\n" for text in lines).encode()
    reply = server.post(body, headers={"Content-Type": "application/jsonlines"})
    for text, line in zip(lines, reply.body.splitlines(), strict=True):
        assert_right(demo, text, json.loads(line))


def test_bad_requests_do_not_harm_those_in_the_same_batch(server, demo):
    bodies = [each for text in TEXTS for each in ({"inputs": text}, {"inputs": None}, b"")]
    with ThreadPoolExecutor(24) as clients:
        replies = list(clients.map(server.post, bodies))
    assert [reply.status for reply in replies] == [200, 400, 400] * len(TEXTS)
    for text, reply in zip(TEXTS, replies[::3], strict=True):
        assert_right(demo, text, reply.json()[0])


def test_every_way_of_calling_curl(server, demo, tmp_path):
    (file := tmp_path / "body.json").write_text(body := '{"inputs": "my policy"}')
    (plain := tmp_path / "input.txt").write_text("my policy\n")
    for arguments in (
        ["-T", file],
        ["-T", plain],
        ["-F", f"data=@{file}"],
        ["-F", "data=my policy"],
        ["-d", "data=my+policy"],
        ["-d", body, "-H", "Content-Type: application/json"],
    ):
        assert_right(demo, "my policy", curl(server, *arguments).json()[0])
    unlabelled = curl(server, "-d", body)
    assert unlabelled.status == 400
    assert "Content-Type: application/json" in unlabelled.json()["error"]


def test_the_answers_and_errors_are_those_of_every_host(server, demo):
    hosts.assert_serves(server, demo)


def test_the_printed_curl_line_works(server):
    line = re.search(r"curl .*", server.log)[0]
    assert json.loads(subprocess.check_output(line, shell=True, timeout=60))[0]["label"] == "POLICY"


def test_a_failure_gets_one_log_line_with_its_request_id_and_without_the_text(server):
    before = len(server.log)
    reply = curl(server, "-i", "-H", "Content-Type: application/json", "-d", json.dumps({SECRET: SECRET}))
    request_id = re.search(rb"x-request-id: (\S+)", reply.body)[1].decode()
    server.post({"inputs": SECRET})
    harness.wait_for(lambda: request_id in server.log, 10, "the log line")
    assert sum(request_id in line and "invalid_input" in line for line in server.log[before:].splitlines()) == 1
    assert SECRET not in server.log


def test_prometheus_shows_what_happened(server, mode):
    client = harness.Client(int(re.search(r":(\d+)/metrics", server.log)[1]))

    def read(name, label=""):
        lines = client.send("GET", "/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)

    def counts():
        served = server.status()["requests"]
        harness.wait_for(lambda: read("safeserve_request_seconds_bucket", 'Inf"') == served, 20, "the metrics")
        outcomes = [read("safeserve_requests_total", f'outcome="{each}"') for each in ("ok", "invalid_input")]
        time.sleep(0.2)  # The other lines of TorchServe's update follow.
        scores = [read("safeserve_labels_total", 'label="POLICY"'), read("safeserve_score_bucket", 'Inf"')]
        return [*outcomes, read("safeserve_tokens_total"), read("safeserve_truncations_total"), *scores]

    before = counts()
    server.post({"inputs": ["policy", "policy " * 300]})
    server.post({"inputs": None})
    assert [new - old for old, new in zip(before, counts(), strict=True)] == [1, 1, 3 + 256, 1, 2, 2]
    assert (read("safeserve_mode", mode), read("safeserve_mode", 'mode="eager"')) == (1, 0)
    for name in (b"safeserve_restarts_total{", b"safeserve_fallbacks_total{"):
        assert name in client.send("GET", "/metrics").body


def test_everything_listens_on_loopback_and_no_port_manages_models(server, host):
    sockets = [each for member in server.family() for each in member.net_connections() if each.status == "LISTEN"]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets}
    assert addresses == ({"127.0.0.1"} if host == "builtin" else {"127.0.0.1", "127.255.255.255"})
    hosts.assert_no_port_manages_models(server, "demo")
    assert server.post({"inputs": "a"}, "/predictions/other").status == 404


def test_a_port_in_use_is_named(server, host, demo):
    command = [harness.BIN / "safeserve", "serve", demo, f"--server={host}", "--port", str(server.port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "address already in use" in done.stderr


def test_the_readmes_first_example(tmp_path):
    serve, call, reply = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / "README.md").read_text())[:3]
    with harness.safeserve(serve.split()[-1], tmp_path, "--compile=off") as server:
        server.wait()
        output = subprocess.check_output(call.replace("localhost:8080", f"127.0.0.1:{server.port}"), shell=True)
    references.assert_close(json.loads(output), json.loads(reply), 1e-3)
