"""`safeserve.load`, with real engines."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import harness
import models
import safeserve
from answers import assert_right


def processes_of(model):
    engine = psutil.Process(model.status()["engine_pid"])
    return [engine, engine.parent()]


@pytest.fixture(scope="module")
def folder(tiny):
    """With its answers in the cache, each later load takes a second."""
    with safeserve.load(tiny, compile="native,eager", wait_for_compile=True):
        return tiny


def test_threads_get_their_own_answers_while_the_engine_is_killed_and_the_folder_removed(folder, tmp_path):
    copy, texts = shutil.copytree(folder, tmp_path / "model"), models.texts(400)
    with safeserve.load(copy) as model, ThreadPoolExecutor(8) as pool:
        shutil.rmtree(copy)
        answers = pool.map(model.predict, texts)
        first = next(answers)
        os.kill(model.status()["engine_pid"], signal.SIGKILL)
        for text, [answer] in zip(texts, [first, *answers], strict=True):
            assert_right(folder, text, answer)
        model.predict("a")
        assert (model.status()["restarts"], model.status()["requests"]) == (1, 401)
        processes = processes_of(model)
    assert harness.alive(processes) == []
    with pytest.raises(safeserve.FatalError, match="closed"):
        model.predict("a")


def test_errors_name_their_cause_and_harm_nothing(folder, tmp_path):
    with safeserve.load(folder, max_texts=3) as model:
        for inputs, parameters, cause in (
            (["a", float("nan")], {}, r"^inputs\[1\] must be"),
            (["a"] * 4, {}, "max_texts"),
            ({"a"}, {}, "holds a set"),
            ("a", {"top": 2}, "Unknown parameter"),
        ):
            with pytest.raises(safeserve.RequestError, match=cause):
                model.predict(inputs, **parameters)
        assert [len(row) for row in model.predict(np.array(["a", "b"]), top_k=2)] == [2, 2]
    with pytest.raises(safeserve.FatalError, match="Did you mean max_texts"):
        safeserve.load(folder, max_text=3)
    with pytest.raises(safeserve.FatalError, match="does not exist"):
        safeserve.load(tmp_path / "none")


def test_closing_wakes_a_thread_that_waits(folder):
    with ThreadPoolExecutor(1) as pool:
        with safeserve.load(folder) as model:
            os.kill(model.status()["engine_pid"], signal.SIGSTOP)
            waiting, processes = pool.submit(model.predict, "a"), processes_of(model)
            harness.wait_for(lambda: model.status()["open_requests"], 10, "the request")
        with pytest.raises(safeserve.RequestError, match="closed meanwhile"):
            waiting.result(10)
    assert harness.alive(processes) == []


def test_a_model_that_is_forgotten_leaves_no_process_or_thread(folder):
    threads = set(threading.enumerate())
    processes = processes_of(safeserve.load(folder))
    gc.collect()
    harness.wait_for(lambda: not harness.alive(processes) and set(threading.enumerate()) <= threads, 20, "the end")


PROGRAM = """
import os, signal, sys, safeserve
model = safeserve.load(sys.argv[1])
assert "torch" not in sys.modules
if not os.fork():
    try:
        model.predict("a")
    except safeserve.FatalError:
        sys.exit(7)
    os._exit(0)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
engine = model.status()["engine_pid"]
os.kill(engine, signal.SIGSTOP)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(1)
try:
    model.predict("a")
except KeyboardInterrupt:
    assert model.status()["open_requests"] == 0
os.kill(engine, signal.SIGKILL)
model.predict("a")
print(model.status()["engine_pid"], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_program_may_fork_be_interrupted_and_end_in_any_way(folder, tmp_path, killed):
    command, env = [sys.executable, "-c", PROGRAM, folder], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as program:
        engine = psutil.Process(int(program.stdout.readline()))
        processes = [engine, *psutil.Process(program.pid).children(recursive=True)]
        if killed:
            program.kill()
    harness.wait_for(lambda: not harness.alive(processes), 10, "the processes to end")
    assert killed or (program.returncode, list(tmp_path.glob("safeserve-model-*"))) == (0, [])


INTERRUPTED = """
import signal, sys, safeserve
signal.signal(signal.SIGALRM, signal.default_int_handler)
with safeserve.load(sys.argv[1], max_open_requests=2) as model:
    for delay in range(1, 400):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay * 1e-5)
            while True:
                model.predict(["where is my card"] * 20)
        except KeyboardInterrupt:
            assert model.status()["open_requests"] == 0
    assert model.status()["restarts"] == 0
"""


def test_an_interrupt_at_any_moment_leaves_no_request_open(folder):
    subprocess.run([sys.executable, "-c", INTERRUPTED, folder], check=True, timeout=120)


FORKED = """
import os, sys, safeserve
model = safeserve.load(sys.argv[1])
engine = model.status()["engine_pid"]
if not os.fork():
    print(engine, flush=True)
sys.stdin.read()
"""


def test_the_engine_ends_with_its_owner_though_a_forked_child_lives(folder):
    with subprocess.Popen(
        [sys.executable, "-c", FORKED, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        engine = psutil.Process(int(program.stdout.readline()))
        processes = [engine, engine.parent()]
        program.kill()
        harness.wait_for(lambda: not harness.alive(processes), 10, "the processes to end")


def test_half_an_emoji_is_read_as_a_server_reads_it(folder):
    with safeserve.load(folder) as model:
        [cut], [replaced] = (model.predict(f"card {each}", attributions=True) for each in ("\ud83d", "\ufffd"))
    assert (cut, cut["attributions"][1]["word"]) == (replaced, "\ufffd")


def test_an_engine_that_may_not_be_started_says_why(folder, tmp_path, monkeypatch):
    (tmp_path / "python").touch(0o644)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(safeserve.FatalError, match=f"Permission denied: '{tmp_path}/python'"):
        safeserve.load(folder)
