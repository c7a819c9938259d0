"""`safeserve.compile`, in the process that calls it."""

import numpy as np
import pytest
import torch
import transformers
from setfit import SetFitModel
from sklearn.linear_model import LogisticRegression
from torch._subclasses import FakeTensorMode

import models
import safeserve
from paths import FAULTS
from safeserve.core.errors import Failure
from safeserve.diagnostics import canary, rules
from safeserve.engine.stock import racing

TEXTS = [*models.texts(9), "", "word " * 400]


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_setfit_gives_the_same_answers_and_its_compiled_code_really_runs(tmp_path, monkeypatch, compiler):
    if not compiler:
        monkeypatch.setenv("CXX", "/nonexistent")
    monkeypatch.setattr(racing, "_WORTH_SWITCHING", 0)  # Speed is for the benchmarks.
    models.save_setfit(tmp_path / "m", LogisticRegression())
    model = SetFitModel.from_pretrained(str(tmp_path / "m"))
    expected, report = model.predict_proba(TEXTS), safeserve.compile(model)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    np.testing.assert_allclose(model.predict_proba(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose([model.predict_proba(text) for text in TEXTS], expected, atol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    calls = 1 + len(TEXTS)
    assert (report.mode, report.compiled_calls, report.eager_calls) == (
        ("default", calls, 0) if compiler else ("eager", 0, calls)
    )
    assert compiler or "C++ compiler" in report.attempts[0].cause


def test_bad_backends_are_passed_over_and_a_later_failure_falls_to_eager(tiny, monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)
    monkeypatch.setattr(racing, "_WORTH_SWITCHING", 0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny)
    inputs = dict(transformers.AutoTokenizer.from_pretrained(tiny)(TEXTS[:3], padding=True, return_tensors="pt"))
    expected = model.base_model(**inputs).last_hidden_state
    causes = {"segfault": "SIGSEGV", "wrong_at_batch_1": "wrong numbers"}
    names = [f"backends:{name}" for name in (*causes, "breaks_in_service")]
    report = safeserve.compile(
        model.base_model, [inputs, {name: each[:1] for name, each in inputs.items()}], [*names, "eager"]
    )
    assert all(cause in attempt.cause for cause, attempt in zip(causes.values(), report.attempts, strict=False))
    with torch.inference_mode():
        torch.testing.assert_close(model.base_model(**inputs).last_hidden_state, expected)
    with pytest.raises((IndexError, RuntimeError)):  # The caller's fault does not cost the mode.
        model.base_model(**inputs | {"input_ids": inputs["input_ids"] + 10**6})
    assert (report.mode, report.compiled_calls) == (names[-1], 1)
    monkeypatch.setenv("BROKEN", "1")
    torch.testing.assert_close(model.base_model(**inputs).last_hidden_state, expected)
    assert (report.mode, report.attempts[-1].outcome) == ("eager", "dropped")


def test_a_module_whose_inputs_cannot_be_guessed_stays_eager_and_says_what_to_pass():
    report = safeserve.compile(module := torch.nn.Conv1d(1, 1, 1))
    assert (report.mode, "example_inputs" in report.attempts[0].remedy) == ("eager", True)
    assert module(torch.ones(1, 1, 2)).shape == (1, 1, 2)
    with pytest.raises(TypeError, match="takes a torch module"):
        safeserve.compile("a path")


@pytest.mark.parametrize("named", [[], ["reduce-overhead"], ["max-autotune"]])
def test_on_a_gpu_no_mode_is_tried_that_would_record_a_graph_for_each_new_length(monkeypatch, named):
    module, tried = torch.nn.Linear(2, 2), []
    with FakeTensorMode():  # The first parameter says where a module is. forward does not use this one.
        on_gpu = torch.empty(1, device="cuda:0")
    module.parameters = lambda: iter([on_gpu])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Fake A10G")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(rules, "obstacles", lambda *_, **__: [])  # This torch has no CUDA kernels.
    monkeypatch.setattr(canary, "run", lambda mode, *_: tried.append(mode) or Failure("there is no GPU", ""))
    report = safeserve.compile(module, modes=named)
    assert tried == ["default"]
    assert [each.mode for each in report.attempts if "fixed shapes" in (each.cause or "")] == named
