"""Integer precisions are measured before they serve, and give way when they fail."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
import models
from conftest import assert_right
from local import Local
from safeserve.core.protocol import Plan
from safeserve.engine import proof
from safeserve.engine.device import Device
from safeserve.engine.products import layers, panels

needs_avx2 = pytest.mark.skipif(not Device().runs_kernel, reason="the kernel needs AVX2")
TEXTS = ["How to create policy?", "Send me the PDF.", *models.texts(6)]


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    """Speed is not judged here."""
    monkeypatch.setattr(proof, "race", lambda *rivals: [[1.0] * len(loads) for loads in rivals])


@needs_avx2
@settings(max_examples=150)
@given(
    st.integers(0, 40) | st.just(700),
    st.integers(1, 50),
    st.sampled_from([16, 48, 384, 4096]),
    st.sampled_from(["normal", "equal", "spike", "zero"]),
    st.sampled_from([1e-12, 1, 1e12]),
    st.booleans(),
    st.integers(1, 3),
)
def test_the_kernel_gives_torchs_product(rows, outputs, inputs, kind, size, whole, threads):
    """Equal numbers give the largest sum that there can be, and a spike the largest single number."""
    panels.load(panels.built(None))
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs) * size, torch.randn(outputs, inputs), torch.randn(outputs) * size
    for each in (x, weight):
        {"equal": lambda t: t.fill_(-size), "spike": lambda t: t[:, 3].mul_(1e6), "zero": torch.zero_}.get(kind, id)(
            each
        )
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    found = panels.PanelLinear(weight, bias, whole)(x)
    torch.set_num_threads(before)
    bound = (2e-3 if whole else 2e-4) * x.double().norm(dim=1)[:, None] * weight.double().norm(
        dim=1
    ) + 1e-6 * bias.abs()
    assert ((found - (x.double() @ weight.double().T + bias)).abs() <= bound).all()


@needs_avx2
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_kernel_keeps_a_nan_to_its_own_row(bad):
    panels.load(panels.built(None))
    x = torch.ones(3, 32)
    x[1, 20] = bad
    found = panels.PanelLinear(torch.ones(5, 32), None, whole=True)(x)
    assert found.isfinite().sum(dim=1).tolist() == [5, 0, 5]
    with pytest.raises(RuntimeError):
        panels.PanelLinear(torch.ones(5, 32), None, whole=True)(torch.ones(2, 16))


@pytest.mark.parametrize(("precision", "most"), [pytest.param("int16", 0.005, marks=needs_avx2), ("int8", 0.2)])
def test_an_encoder_reports_its_error_and_keeps_its_answers(demo, tmp_path, precision, most):
    served = Local(demo, precision=precision, cache_dir=tmp_path)
    [trial] = served.traits.precisions
    assert (served.traits.precision, trial.outcome) == (precision, "passed")
    assert 1e-5 < trial.error < most
    assert f"{precision} moves the output by" in served.traits.warnings[0]
    for text, answer in zip(TEXTS, served({"inputs": TEXTS}), strict=True):
        assert_right(demo, text, answer, most / 10)


def test_a_generator_in_int8_says_what_it_said_before(tmp_path):
    served = Local(models.downloaded(models.DISTILGPT2), precision="int8", cache_dir=tmp_path)
    assert (served.traits.precision, served.traits.layout) == ("int8", "pooled")
    [answer] = served({"inputs": "The President of the United", "max_new_tokens": 1})
    assert answer["generated_text"].endswith(" States")


@pytest.mark.parametrize("generator", [False, True])
def test_int8_that_is_too_far_off_leaves_no_trace_and_is_not_tried_again(tmp_path, monkeypatch, generator):
    if generator:
        folder, body = models.save_generator(tmp_path / "m", "llama", initializer_range=1.0), {"max_new_tokens": 9}
    else:
        folder, body = models.save_classifier(tmp_path / "m", initializer_range=2.0), {}
    monkeypatch.setattr(Device, "lower_precisions", lambda _: [])
    served = Local(folder, precision="int8")
    assert served.traits.precision == "float32"
    assert "int8 is not used, and the model runs in float32: it moves the output by" in served.traits.warnings[-1]
    assert served({"inputs": TEXTS, **body}) == Local(folder)({"inputs": TEXTS, **body})

    tried = []
    monkeypatch.setattr(layers, "Int8Linear", lambda *_: tried.append(1) or 1 / 0)
    assert (Local(folder, precision="int8").traits.precisions[0].cached, tried) == (True, [])
    again = Local(folder, Plan("eager", remember=False), precision="int8")  # as `safeserve check` starts
    assert (again.traits.precisions[0].cause, tried) == ("ZeroDivisionError: division by zero", [1])


@needs_avx2
def test_without_a_compiler_auto_keeps_float32(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "lower_precisions", lambda _: [])
    monkeypatch.setenv("CXX", "/nonexistent")
    served = Local(demo, precision="auto", cache_dir=tmp_path)
    assert (served.traits.precision, served.traits.kernel) == ("float32", b"")
    assert "No working C++ compiler" in served.traits.precisions[0].cause


@pytest.mark.large
@pytest.mark.parametrize("generator", [False, True])
def test_int8_compiles(demo, tmp_path, generator):
    with harness.safeserve(models.DISTILGPT2 if generator else demo, tmp_path, "--precision=int8") as server:
        status = server.wait(settled=True)
        assert (status["precision"], status["mode"]) == ("int8", "aot"), status
        [answer] = server.post({"inputs": TEXTS[0]}).json()
        assert answer["generated_text"] if generator else np.isfinite(answer["score"])
