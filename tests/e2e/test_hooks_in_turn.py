"""An inference.py that was written for one request at a time, on the hosts that take many."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
import models
from answers import assert_right
from harness import free_port

WITH_A_GLOBAL = """
import json

def input_fn(body, content_type):
    global customer
    asked = json.loads(body)
    customer = asked["customer"]
    return {"inputs": asked["text"]}

def output_fn(prediction, accept):
    return prediction[0] | {"customer": customer}
"""


def with_code(tiny, home, source):
    folder = shutil.copytree(tiny, home / "m")
    (folder / "code").mkdir()
    (folder / "code/inference.py").write_text(source)
    return folder


@pytest.mark.parametrize("host", ["torchserve", "builtin"])
def test_no_caller_gets_anothers_value(tiny, tmp_path, host):
    folder, port, texts = with_code(tiny, tmp_path, WITH_A_GLOBAL), free_port(), models.texts(120)
    # Every tenth fails in input_fn, and every seventh in the model's own checks. Neither may hold up the line.
    bodies = [{"customer": at, "text": text if at % 7 else None} if at % 10 else {} for at, text in enumerate(texts)]
    command = [harness.BIN / "safeserve", "serve", folder, "--server", host, "--port", port, "--compile=off"]
    with harness.Server(command, port, tmp_path) as server, ThreadPoolExecutor(12) as pool:
        server.wait()
        for at, reply in enumerate(pool.map(lambda body: harness.Client(port).post(body), bodies)):
            assert reply.status == (200 if at % 7 and at % 10 else 400)
            if reply.status == 200:
                assert reply.json()["customer"] == at
                assert_right(tiny, texts[at], reply.json())
        assert server.status()["open_requests"] == 0


@pytest.mark.parametrize("arguments", ["serve", "serve --server=torchserve", "package -o m.mar --no-compare"])
def test_a_predict_fn_stops_the_command(tiny, tmp_path, arguments):
    folder = with_code(tiny, tmp_path, "def predict_fn(data, model):\n    return 'blocked'")
    command = [harness.BIN / "safeserve", *arguments.split(), folder, "--compile=off"]
    command += [f"--port={free_port()}"] * arguments.startswith("serve")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert (done.returncode, "delete predict_fn" in done.stderr) == (1, True), done.stderr
