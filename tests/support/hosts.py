"""Hosts started as their users start them, and what every one of them must answer."""

import contextlib
import json
import os
import tarfile

import psutil

import harness
from answers import assert_right
from harness import free_port
from paths import ROOT
from safeserve.cache.store import FORMAT, Artifact
from safeserve.cli.main import main

HOOKS = """
import json

def model_fn(model_dir):
    raise AssertionError("safeserve loads the model")

def input_fn(body, content_type):
    return {"inputs": json.loads(body)["question"]}

def output_fn(prediction, accept, context):
    return f"{prediction[0]['label']} as {accept}"
"""


def unpacked(model, home, *flags):
    """As SageMaker leaves it in /opt/ml/model."""
    assert main(["package", str(model), "-o", str(home / "model.tar.gz"), "--no-compare", *flags]) == 0
    with tarfile.open(home / "model.tar.gz") as archive:
        archive.extractall(home / "model", filter="data")
    return home / "model"


@contextlib.contextmanager
def toolkit(kind, home, python=harness.BIN / "python", **env):
    port = free_port()
    env = {
        "SAGEMAKER_BASE_DIR": str(home),
        "SAGEMAKER_BIND_TO_PORT": str(port),
        "SAGEMAKER_MODEL_SERVER_WORKERS": "1",
        "PROPERTIES": f"metrics_address=http://127.0.0.1:{free_port()}\ngrpc_inference_port=0\ngrpc_management_port=0\n",
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "TMPDIR": str(home),
        "TEMP": str(home),
    } | env
    with harness.Server([python, ROOT / "tests/support/toolkit_host.py", kind], port, home, env) as server:
        try:
            harness.wait_for(lambda: server.get("/ping").status or server.process.poll(), 300, "the port")
            yield server
        finally:  # The toolkit's launcher is not the server's parent.
            with contextlib.suppress(OSError, psutil.Error):
                java = psutil.Process(int((home / ".model_server.pid").read_text()))
                for process in [java, *java.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()


@contextlib.contextmanager
def plain_torchserve(home, *arguments):
    """Yields the server, and a client for its management port."""
    port, management = free_port(), free_port()
    properties = harness.port_properties(port) + f"management_address=http://127.0.0.1:{management}\n"
    (home / "config.properties").write_text(properties)
    (home / "store").mkdir(exist_ok=True)
    options = "--start --foreground --ncs --disable-token-auth --model-store store"
    command = [harness.BIN / "torchserve", *options.split(), *arguments]
    with harness.Server(command, port, home, {"TMPDIR": str(home), "TEMP": str(home)}) as server:
        harness.wait_for(lambda: server.get("/ping").status, 120, "the port")
        yield server, harness.Client(management, timeout=300)


@contextlib.contextmanager
def held_back(mode, cache_dir, home):
    """A server with a cold cache and these variables stays eager for as long as the block runs."""
    if mode != "native":  # A build waits for the cache's lock.
        with Artifact(cache_dir / FORMAT / "key", mode, "float32").locked(lambda: None):
            yield {}
        return
    (hold := home / "hold").touch()
    try:
        yield {"HOLD_NATIVE": str(hold)}
    finally:
        hold.unlink()


def assert_no_port_manages_models(server, name):
    ports = {
        each.laddr.port
        for member in server.family()
        for each in member.net_connections()
        if each.status == "LISTEN" and each.laddr.ip.endswith("127.0.0.1")
    }
    assert server.port in ports
    for port in ports:
        for method, path in (("POST", "/models?url=model&model_name=other"), ("DELETE", f"/models/{name}")):
            with contextlib.closing(harness.Client(port, timeout=10)) as client:
                assert client.send(method, path).status in (404, 405), (port, method)


def assert_serves(server, model, text="How to create policy?"):
    """The same answers and the same errors, on every host."""
    before = server.wait()
    for body, content_type in (
        ({"inputs": [text]}, "application/json"),
        (b"\xef\xbb\xbf" + json.dumps({"inputs": text}).encode(), "Application/JSON; charset=utf-8"),
        (f"inputs\r\n{text}\r\n".encode("utf-16"), "text/csv"),
    ):
        [answer] = server.post(body, headers={"Content-Type": content_type}).json()
        assert_right(model, text, answer)
    lines = server.post(b'{"inputs": "a"}\n{"inputs": "\\ud83d"}\n', headers={"Content-Type": "application/jsonlines"})
    assert (lines.status, lines.content_type, len(lines.body.splitlines())) == (200, "application/jsonlines", 2)
    for body, headers, status, kind in (
        (b'{"inputs": "blue shirt}', {}, 400, "invalid_body"),
        (b'{"inputs": "ma\xf1ana"}', {}, 400, "invalid_body"),
        (b"", {}, 400, "invalid_body"),
        ({"inputs": [text, None]}, {"Accept": "text/csv"}, 400, "invalid_input"),
        ({"inputs": text}, {"Accept": "image/png"}, 406, "not_acceptable"),
        ({"inputs": "a" * 2_000_001}, {}, 413, "too_large"),
        (b"a", {"Content-Type": "application/x-npy"}, 415, "unsupported_type"),
    ):
        reply = server.post(body, headers=headers)
        assert (reply.status, reply.content_type, reply.json()["type"]) == (status, "application/json", kind)
    [answer] = server.post({"inputs": text, "id": "007", "threshold": 1, "attributions": True}).json()
    assert_right(model, text, answer)
    assert (answer["id"], answer["unsure"], len(answer["attributions"])) == ("007", True, len(text.split()))
    pieces = server.post({"inputs": f"Hello,\r\n\r\n{text}\n", "split": "paragraph", "merge": "none"}).json()
    assert [(each["start"], each["end"]) for each in pieces] == [(0, 6), (10, 10 + len(text))]
    assert_right(model, text, pieces[1])
    status = server.status()
    assert status["restarts"] == 0
    assert (status["engine_pid"] == before["engine_pid"]) == (status["mode"] == before["mode"])


def assert_hooks_apply(server, label):
    assert server.wait()["ready"]
    reply = server.post({"question": "How to create policy?"}, headers={"Accept": "text/x-label"})
    assert reply == (200, f"{label} as text/x-label".encode(), "text/x-label")
    refused = server.post({"inputs": "a"})
    assert (refused.status, refused.json()["error"]) == (400, """input_fn raised KeyError. Got: "'question'".""")
