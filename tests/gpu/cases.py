"""What a GPU has to do. scripts/test-gpu runs these on a real one, and tests/e2e/test_devices.py on the fake one.

Each takes an empty folder, and returns the last status. They need no pytest, network, Java or setfit.
"""

import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from unittest import mock

import joblib
import numpy as np
import torch
import transformers

from paths import FAULTS
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions, SamplingParams
from safeserve.core.settings import Settings
from safeserve.engine.device import open_device
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor
from small_models import LONG_TEXTS, TEXTS, embed, overflow_at, save_generator, save_setfit

_SETTLING_SECONDS = 330
_TOLERANCES = {"float32": 0.0002, "float16": 0.005, "bfloat16": 0.03}  # for a probability
_KERNELS = ("flash", "efficient")


@contextlib.contextmanager
def serving(folder, modes=None, faults=False, any_speed=True, settle=True, env=None, **chosen):
    """On the usual ladder, unless modes are named."""
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(FAULTS), os.environ.get("PYTHONPATH")])), **(env or {})}
    env |= {"ANY_SPEED": "1"} if any_speed else {}
    env |= {"FAULTS_DIR": str(folder)} if faults or "FAULTS_DIR" in os.environ else {}
    chosen = {"threads": 1, "cache_dir": str(folder / "cache"), "batch_tokens": 128} | chosen
    settings = Settings(compile=() if modes is None else (*modes, "eager"), device="cuda", **chosen)
    with mock.patch.dict(os.environ, env), contextlib.closing(Supervisor(ModelSpec(folder, settings))) as supervisor:
        supervisor.wait_until_ready()
        if settle:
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
    assert (status["graphs"] > 0) == (mode != "default"), status
    assert status["layout"] != "single", status  # The probe would have found that padding changes the answers.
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


def assert_classifies(supervisor, expected, tolerance=_TOLERANCES["float16"], texts=TEXTS):
    np.testing.assert_allclose(probabilities(supervisor, texts), expected, atol=tolerance)
    np.testing.assert_allclose(probabilities(supervisor, texts[:1]), expected[:1], atol=tolerance)


@contextlib.contextmanager
def traffic(supervisor, expected, callers=4):
    """Callers ask all the while, and every answer has to come and be right."""
    stop = threading.Event()

    def call(caller):
        while not stop.is_set():
            found = probabilities(supervisor, TEXTS[caller::16])
            np.testing.assert_allclose(found, expected[caller::16], atol=_TOLERANCES["float16"])
            stop.wait(0.02)

    with concurrent.futures.ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(call, caller) for caller in range(callers)]
        try:
            yield
        finally:
            stop.set()
    for each in calls:
        each.result()


def classifies(family, mode, folder, precision="auto", attention=None, **shape):
    """`mode` None is the usual ladder. With more than the usual positions, some texts are long."""
    texts = TEXTS + (LONG_TEXTS if shape.get("positions") else [])
    expected, runs_in = save_setfit(folder, family, asked=texts, **shape), precision.replace("auto", "float16")
    with serving(folder, mode and [mode], precision=precision) as supervisor:
        assert_classifies(supervisor, expected, _TOLERANCES[runs_in], texts)
        status = assert_runs_in(supervisor, mode or "native", runs_in)
    assert attention is None or status["attention"] in attention, status
    return status


def assert_generates(supervisor, model, tokenizer, prompts, precision):
    jobs = [Job([text], SamplingParams({"max_new_tokens": 3 + at}).copies()) for at, text in enumerate(prompts)]
    for text, completion in zip(prompts, answers(supervisor, jobs), strict=True):
        # Rounding may choose another of two tokens that nearly tie, so each is judged after those before it.
        prompt, new = tokenizer(text).input_ids, [token.id for token in completion.tokens]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        behind = logits.max(1).values - logits[range(len(new)), new]
        assert behind.max() < 20 * _TOLERANCES[precision], (text, behind)


def generates(family, mode, precision, folder, **shape):
    """A precision other than float32 is that of the checkpoint, which `auto` then keeps."""
    model, tokenizer = save_generator(folder, family, dtype=getattr(torch, precision), **shape)
    if precision == "bfloat16" and _sm() < 80:
        precision = "float32"
    prompts = TEXTS[:11] + (LONG_TEXTS[:2] if shape.get("positions") else [])
    budgets = {"max_batch_total_tokens": 500, "max_batch_prefill_tokens": 100}
    with serving(folder, mode and [mode], max_total_tokens=shape.get("positions", 64), **budgets) as supervisor:
        assert_generates(supervisor, model, tokenizer, prompts, precision)
        status = assert_runs_in(supervisor, mode or "native", precision)
    assert mode or status["attention"].startswith(_KERNELS), status
    return status


def _sm():
    return open_device("cuda", 0, str).gpu.sm


def a_text_overflows(folder):
    save_setfit(folder)
    overflow_at(folder, "w7")
    body, tokenizer = transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    texts = [*TEXTS[:20], f"{TEXTS[3]} w7"]
    expected = joblib.load(folder / "model_head.pkl").predict_proba(embed(body, tokenizer, texts))
    with serving(folder) as supervisor:
        assert_classifies(supervisor, expected, texts=texts)
        return assert_runs_in(supervisor, "native", "float16")


def _falls_back(folder, mode, env=None):
    expected = save_setfit(folder, "mpnet")
    with serving(folder, [mode, "native"], settle=False, env=env) as supervisor:
        with traffic(supervisor, expected):
            settled(supervisor)
        assert_classifies(supervisor, expected)
        status = assert_runs_in(supervisor, "native", "float16")
    [attempt] = [each for each in status["attempts"] if each["mode"] == mode]
    assert attempt["outcome"] == "failed" and "kernel image" in attempt["cause"], attempt
    return status


def a_kernel_does_not_load(folder):
    """The driver is handed a file that is no kernel."""
    return _falls_back(folder, "backends:invalid_image")


def tritons_kernel_does_not_load(folder):
    """Inductor and Triton do all of their work, but for another GPU. Triton has had that variable since 3.3."""
    return _falls_back(folder, "default", {"TRITON_OVERRIDE_ARCH": "sm90" if _sm() // 10 == 8 else "sm80"})


def faults_under_graphs(folder):
    """Running out of memory costs no engine, a device-side assert costs one, and neither costs a request."""
    expected = save_setfit(folder)
    with serving(folder, ["native"], faults=True) as supervisor:
        for fault, restarts in (("oom-once", 0), ("sticky", 1)):
            assert_runs_in(supervisor, "native", "float16")
            with traffic(supervisor, expected):
                (folder / fault).touch()
                assert_classifies(supervisor, expected)
            assert ((folder / fault).exists(), supervisor.status()["restarts"]) == (False, restarts)
        status = supervisor.status()
    [native] = [each for each in status["attempts"] if each["mode"] == "native"]
    assert native["outcome"] == "dropped" and "SIGABRT" not in native["cause"], native
    return status


def int8(folder):
    expected = save_setfit(folder)
    with serving(folder, [], precision="int8") as supervisor:
        assert_classifies(supervisor, expected, 0.03)
        status = supervisor.status()
        [trial, *_] = status["precisions"]
        assert status["precision"] == "int8" or "from sm_80" in trial["cause"], trial
        assert status["layout"] == "padded", status
        return status


# Those that compile go first, since they take longest.
NEED_TRITON = {
    "mpnet-reduce-overhead": functools.partial(classifies, "mpnet", "reduce-overhead"),
    "llama-reduce-overhead": functools.partial(generates, "llama", "reduce-overhead", "float16"),
    "bert-default": functools.partial(classifies, "bert", "default"),
    "gpt2-default": functools.partial(generates, "gpt2", "default", "float16"),
    "tritons-kernel-does-not-load": tritons_kernel_does_not_load,
}
WITHOUT_TRITON = {
    "mpnet-usual-ladder": functools.partial(classifies, "mpnet", None),
    "bert-usual-ladder": functools.partial(classifies, "bert", None, attention=_KERNELS),
    # A GPU that has flash attention would otherwise never run the kernel of one that has not.
    "bert-float32": functools.partial(classifies, "bert", None, precision="float32", attention=["efficient"]),
    "llama-float32": functools.partial(generates, "llama", None, "float32"),
    "bert-long-heads-of-64": functools.partial(
        classifies, "bert", None, attention=_KERNELS, width=128, head_size=64, positions=320
    ),
    "llama-long-heads-of-128": functools.partial(generates, "llama", None, "bfloat16", width=512, positions=320),
    "qwen3-embedder": functools.partial(classifies, "qwen3", None, attention=_KERNELS),
    "a-text-overflows": a_text_overflows,
    "mpnet-cuda-graphs": functools.partial(classifies, "mpnet", "cuda-graphs"),
    "llama-usual-ladder": functools.partial(generates, "llama", None, "float16"),
    "gpt2-usual-ladder": functools.partial(generates, "gpt2", None, "float16"),
    "gpt2-cuda-graphs": functools.partial(generates, "gpt2", "cuda-graphs", "float16"),
    "llama-cuda-graphs": functools.partial(generates, "llama", "cuda-graphs", "float32"),
    "a-kernel-does-not-load": a_kernel_does_not_load,
    "faults-under-graphs": faults_under_graphs,
    "int8": int8,
}
