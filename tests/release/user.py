"""Runs the installed command, and talks to what it serves."""

import contextlib
import csv
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from release import calls

STORED = Path(__file__).parent / "stored"
COMMAND = Path(sys.executable).with_name("safeserve")
STATUS = calls.call({"safeserve": "status"})


def environment(home, **more):
    own = {name: value for name, value in os.environ.items() if not name.startswith("SAFESERVE_")}
    return own | {"XDG_CACHE_HOME": str(home / "cache"), "CUDA_VISIBLE_DEVICES": ""} | more


def run(home, *arguments, stdin="", **variables):
    env = environment(home, **variables)
    return subprocess.run([COMMAND, *arguments], cwd=home, env=env, input=stdin, capture_output=True, text=True)


def report(home, *arguments, **options):
    done = run(home, *arguments, **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def free_port():
    for port in random.SystemRandom().sample(range(10000, 20000), 100):
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def fetch(port, method, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        return reply, reply.read().decode()


def send(port, call, path="/invocations"):
    """The reply, with its body parsed."""
    body = call["body"] if isinstance(call["body"], str) else json.dumps(call["body"])
    reply, text = fetch(port, "POST", path, body.encode(call["encoding"]), call["headers"])
    kind = reply.getheader("content-type")
    warned = reply.getheader("X-Safeserve-Warning", "none").strip() != "none"
    found = {"status": reply.status, "content_type": kind, "body": _parsed(text, kind)}
    return found | ({"warned": True} if warned else {})


def _parsed(text, kind):
    if kind == "application/json":
        return json.loads(text)
    if kind == "application/jsonlines":
        return [json.loads(line) for line in text.splitlines()]
    if kind == "text/event-stream":
        events = [line.removeprefix("data: ") for line in text.splitlines() if line]
        return [each if each == "[DONE]" else json.loads(each) for each in events]
    if kind.startswith("text/csv"):
        rows = csv.reader(text.splitlines())
        return [[float(cell) if re.fullmatch(r"-?\d[\d.e-]*", cell) else cell for cell in row] for row in rows]
    return text


def metric_names(port):
    """Each of our series, as its name with the labels that we give it."""
    names = set()
    for name, labels in re.findall(r"^(safeserve_\w+)\{(.*)\}", fetch(port, "GET", "/metrics")[1], re.MULTILINE):
        names.add(name)
        names.update(f"{name} {label}" for label in re.findall(r'\b(?:outcome|le|mode)="[^"]*"', labels))
    return sorted(names)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(ConnectionError):
            if value := condition():
                return value
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextlib.contextmanager
def served(home, model, *flags):
    """Yields the port. The server has to stop with the exit code 0 afterwards."""
    port = free_port()
    fixed = ["--name=m", f"--port={port}", "--compile=off", "--precision=float32", "--threads=1"]
    with (home / "log").open("w") as log:
        command = [COMMAND, "serve", STORED / model, *fixed, *calls.FLAGS.get(model, []), *flags]
        server = subprocess.Popen(command, cwd=home, env=environment(home), stdout=log, stderr=log)
    try:
        wait_for(lambda: server.poll() is not None or fetch(port, "GET", "/ping")[0].status == 200)
        assert server.poll() is None, (home / "log").read_text()
        yield port
    finally:
        server.terminate()
        code = server.wait(60)
    assert code == 0


def reports(home, port):
    """The JSON that the commands print."""
    load = ["loadtest", f"http://127.0.0.1:{port}", "--requests=3", "--json"]
    return {
        "status": send(port, STATUS)["body"],
        "loadtest": report(home, *load),
        "explain": report(home, "explain", "-", "--json", stdin=calls.LOG),
        "doctor": report(home, "doctor", "--json", "--sm=75", "--driver=470", "--torch=2.1.0"),
        "check": report(home, "check", STORED / "models/generator", "--json", *calls.SETTING_FLAGS),
    }


def keys(value, path=""):
    """Every path of keys in a JSON value."""
    if isinstance(value, list):
        return {found for each in value for found in keys(each, path + "[]")}
    if isinstance(value, dict):
        return {found for name, each in value.items() for found in keys(each, f"{path}.{name}")} | {path}
    return {path}
