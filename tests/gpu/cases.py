"""What a GPU has to do. scripts/test-gpu runs these on a real one, and tests/e2e/test_devices.py on the fake one.

Each takes an empty folder, and returns the last status. They need no pytest, network, Java or setfit.
"""

import contextlib
import functools
import os
import time
from unittest import mock

import numpy as np
import torch

from paths import FAULTS
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions, SamplingParams
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor
from small_models import TEXTS, save_generator, save_setfit

_SETTLING_SECONDS = 330


@contextlib.contextmanager
def serving(folder, modes=None, faults=False, any_speed=True, **chosen):
    """On the usual ladder, unless modes are named."""
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(FAULTS), os.environ.get("PYTHONPATH")]))}
    env |= {"ANY_SPEED": "1"} if any_speed else {}
    env |= {"FAULTS_DIR": str(folder)} if faults or "FAULTS_DIR" in os.environ else {}
    chosen = {"threads": 1, "cache_dir": str(folder / "cache"), "batch_tokens": 128} | chosen
    settings = Settings(compile=() if modes is None else (*modes, "eager"), device="cuda", **chosen)
    with mock.patch.dict(os.environ, env), contextlib.closing(Supervisor(ModelSpec(folder, settings))) as supervisor:
        supervisor.wait_until_ready()
        settled(supervisor)
        yield supervisor


def settled(supervisor):
    deadline = time.monotonic() + _SETTLING_SECONDS
    while not (status := supervisor.status())["settled"]:
        assert time.monotonic() < deadline and not status["error"], status
        time.sleep(0.1)
    return status


def assert_runs_in(supervisor, mode, precision):
    """No engine has been lost, so this is what gave the answers so far."""
    status = supervisor.status()
    found = status["mode"], status["precision"], status["restarts"]
    assert found == (mode, precision, 0), (found, status["attempts"], status["precisions"])
    return status


def answers(supervisor, jobs):
    numbers, outcomes = supervisor.submit(jobs), {}
    while waiting := {number: None for number in numbers if number not in outcomes}:
        outcomes |= supervisor.collect(waiting)
    return [prediction for number in numbers for prediction in outcomes[number].predictions]


def probabilities(supervisor, texts=TEXTS, at_once=8):
    groups = [texts[start : start + at_once] for start in range(0, len(texts), at_once)]
    jobs = [Job(group, [ClassifyOptions(top_k=None, ranked=False)] * len(group)) for group in groups]
    return [[score for _, score in each.scores] for each in answers(supervisor, jobs)]


def assert_classifies(supervisor, expected, tolerance=0.005):
    np.testing.assert_allclose(probabilities(supervisor), expected, atol=tolerance)
    np.testing.assert_allclose(probabilities(supervisor, TEXTS[:1]), expected[:1], atol=tolerance)


def classifies(family, mode, folder):
    """`mode` None is the usual ladder. The precision is left to be chosen."""
    expected = save_setfit(folder, family)
    with serving(folder, mode and [mode]) as supervisor:
        assert_classifies(supervisor, expected)
        return assert_runs_in(supervisor, mode or "native", "float16")


def generates(family, mode, precision, folder):
    model, tokenizer = save_generator(folder, family)
    with serving(folder, mode and [mode], precision=precision, max_batch_total_tokens=500) as supervisor:
        jobs = [Job([text], SamplingParams({"max_new_tokens": 3 + at}).copies()) for at, text in enumerate(TEXTS[:11])]
        for text, completion in zip(TEXTS, answers(supervisor, jobs), strict=False):
            # Rounding may choose another of two tokens that nearly tie, so each is judged after those before it.
            prompt, new = tokenizer(text).input_ids, [token.id for token in completion.tokens]
            with torch.no_grad():
                logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
            behind = logits.max(1).values - logits[range(len(new)), new]
            assert behind.max() < (0.001 if precision == "float32" else 0.1), (text, behind)
        return assert_runs_in(supervisor, mode or "native", precision)


def a_kernel_does_not_load(folder):
    expected = save_setfit(folder, "mpnet")
    with serving(folder, ["backends:invalid_image", "native"]) as supervisor:
        assert_classifies(supervisor, expected)
        status = assert_runs_in(supervisor, "native", "float16")
        assert any("kernel image" in (each["cause"] or "") for each in status["attempts"]), status["attempts"]
        return status


def faults_under_graphs(folder):
    """Running out of memory costs no engine, a device-side assert costs one, and neither costs a request."""
    expected = save_setfit(folder)
    with serving(folder, ["native"], faults=True) as supervisor:
        for fault, restarts in (("oom-once", 0), ("sticky", 1)):
            assert_runs_in(supervisor, "native", "float16")
            (folder / fault).touch()
            assert_classifies(supervisor, expected)
            assert ((folder / fault).exists(), supervisor.status()["restarts"]) == (False, restarts)
        return supervisor.status()


def int8(folder):
    expected = save_setfit(folder)
    with serving(folder, [], precision="int8") as supervisor:
        assert_classifies(supervisor, expected, 0.03)
        status = supervisor.status()
        [trial, *_] = status["precisions"]
        assert status["precision"] == "int8" or "from sm_80" in trial["cause"], trial
        return status


# Those that compile go first, since they take longest.
NEED_TRITON = {
    "mpnet-reduce-overhead": functools.partial(classifies, "mpnet", "reduce-overhead"),
    "llama-reduce-overhead": functools.partial(generates, "llama", "reduce-overhead", "float16"),
    "bert-default": functools.partial(classifies, "bert", "default"),
    "gpt2-default": functools.partial(generates, "gpt2", "default", "float16"),
}
WITHOUT_TRITON = {
    "mpnet-usual-ladder": functools.partial(classifies, "mpnet", None),
    "bert-usual-ladder": functools.partial(classifies, "bert", None),
    "mpnet-cuda-graphs": functools.partial(classifies, "mpnet", "cuda-graphs"),
    "llama-usual-ladder": functools.partial(generates, "llama", None, "float16"),
    "gpt2-usual-ladder": functools.partial(generates, "gpt2", None, "float16"),
    "gpt2-cuda-graphs": functools.partial(generates, "gpt2", "cuda-graphs", "float16"),
    "llama-cuda-graphs": functools.partial(generates, "llama", "cuda-graphs", "float32"),
    "a-kernel-does-not-load": a_kernel_does_not_load,
    "faults-under-graphs": faults_under_graphs,
    "int8": int8,
}
