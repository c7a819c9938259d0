"""Integer precisions are measured before they serve, and give way when they fail."""

import contextlib
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import harness
import models
from conftest import assert_right
from local import Local
from safeserve.core import machine
from safeserve.diagnostics import catalogue
from safeserve.engine import probing
from safeserve.engine.device import Device
from safeserve.engine.kernels import activation, attention, library, linear, quantize
from safeserve.engine.kernels.int8 import Int8Linear
from safeserve.engine.modes import Aot
from safeserve.ipc.messages import Plan

needs_avx2 = pytest.mark.skipif(not Device().runs_kernels, reason="the kernel needs AVX2")
each_width = pytest.mark.parametrize("compiler", ["g++", "g++ -mno-avx512f -mno-sse4a"], ids=["own", "Intel's AVX2"])
TEXTS = ["How to create policy?", "Send me the PDF.", *models.texts(6)]


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    """Speed is not judged here."""
    monkeypatch.setattr(probing, "race", lambda *rivals: [[1.0] * len(loads) for loads in rivals])


@contextlib.contextmanager
def on_kernel(count, compiler="g++"):
    library.load(library._build(compiler))
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@needs_avx2
@each_width
@settings(max_examples=150)
@given(
    st.integers(0, 40) | st.just(700),
    st.integers(1, 140),
    st.sampled_from([16, 48, 384, 4096]),
    st.sampled_from(["normal", "equal", "spike", "zero"]),
    st.sampled_from([1e-12, 1, 1e12]),
    st.booleans(),
    st.integers(1, 3),
)
def test_the_kernel_gives_torchs_product(compiler, rows, outputs, inputs, kind, size, whole, threads):
    """Equal numbers give the largest sum that there can be, and a spike the largest single number."""
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs) * size, torch.randn(outputs, inputs), torch.randn(outputs) * size
    for each in (x, weight):
        {"equal": lambda t: t.fill_(-size), "spike": lambda t: t[:, 3].mul_(1e6), "zero": torch.zero_}.get(kind, id)(
            each
        )
    with on_kernel(threads, compiler):
        found = (linear.in_int16 if whole else linear.KernelLinear)(weight, bias)(x)
    bound = (2e-3 if whole else 2e-4) * x.double().norm(dim=1)[:, None] * weight.double().norm(
        dim=1
    ) + 1e-6 * bias.abs()
    assert ((found - (x.double() @ weight.double().T + bias)).abs() <= bound).all()


@needs_avx2
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int8])
def test_the_kernel_keeps_a_nan_to_its_own_row(bad, dtype):
    x, layer = torch.ones(3, 64), linear.KernelLinear(torch.ones(5, 64, dtype=dtype), None, torch.ones(5))
    x[1, 4] = bad
    with on_kernel(1):
        assert layer(x).isfinite().sum(dim=1).tolist() == [5, 0, 5]
    with pytest.raises(RuntimeError):
        layer(torch.ones(2, 16))


def _starve_a_compiled_kernel(folder):
    """There is room for the output, which torch allocates, and none for the kernel's 128 MB of rounded inputs."""
    x, layer, own = torch.ones(16384, 4096), linear.in_int16(torch.ones(1, 4096), None), psutil.Process()
    with on_kernel(1):
        Aot.build(lambda: torch.export.export(layer, (x,)), folder)
        mode = Aot(folder, Device(), [])
        before = own.rlimit(resource.RLIMIT_AS)
        own.rlimit(resource.RLIMIT_AS, (own.memory_info().vms + 2**24, before[1]))
        with pytest.raises((MemoryError, RuntimeError)) as raised:
            mode(x)
        own.rlimit(resource.RLIMIT_AS, before)
        return catalogue.is_out_of_memory(raised.value), mode(x).mean().item()


@needs_avx2
def test_a_compiled_kernel_that_runs_out_of_memory_says_so_and_works_afterwards(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert fresh.submit(_starve_a_compiled_kernel, tmp_path).result() == (True, pytest.approx(4096, rel=1e-3))


@needs_avx2
@each_width
@given(st.integers(1, 40), st.integers(1, 140), st.sampled_from([16, 48, 384]))
def test_the_kernel_gives_onednns_int8_product(compiler, rows, outputs, inputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs) * 3 + 1, torch.randn(outputs, inputs)
    with mock.patch.object(machine, "cpu_flags", lambda: ["avx2"]):  # for weights that need no VNNI
        layer = Int8Linear(weight, torch.randn(outputs), torch.randn(50, inputs) + 1, -1, on_gpu=False)
        expected = layer(x)
        layer.use_kernels()
    with on_kernel(1, compiler):
        gaps = (layer(x) - expected).abs()
    assert layer.on_kernels
    assert gaps.max() < 0.5  # An input halfway between two levels may go to either.
    assert gaps.median() < 1e-3


@needs_avx2
@each_width
@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=5),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from([32, 64, 96])),
    st.sampled_from(["texts", "holes", "bias", "blind", "finite"]),
    st.sampled_from([None, 3.0]),
    st.integers(1, 3),
)
def test_the_kernel_gives_torchs_attention(compiler, lengths, shape, kind, scale, threads):
    torch.manual_seed(0)
    (rows, heads, size), width = shape, sum(lengths)
    inputs = torch.randn(3, rows, heads, width, size)
    texts = torch.stack([torch.repeat_interleave(torch.tensor(lengths)).roll(row) for row in range(rows)])
    allowed = (texts[:, :, None] == texts[:, None, :])[:, None]
    allowed &= torch.rand(allowed.shape) < {"holes": 0.3, "blind": 0}.get(kind, 1)
    mask = torch.where(allowed, torch.randn(allowed.shape) * (kind == "bias"), -1e9 if kind == "finite" else -torch.inf)
    expected = functional.scaled_dot_product_attention(*inputs.double(), mask.double(), scale=scale)
    with (
        on_kernel(threads, compiler),
        attention.SkipMasked(),
        mock.patch.object(library, "call", wraps=library.call) as call,
    ):
        found = functional.scaled_dot_product_attention(*inputs, attn_mask=mask, scale=scale)
    assert call.call_count == 1
    torch.testing.assert_close(found.double(), expected, atol=1e-4 if scale else 5e-6, rtol=0)


@needs_avx2
def test_attention_shows_a_nan_and_leaves_to_torch_what_the_kernel_cannot_do():
    inputs, mask = torch.randn(3, 1, 2, 9, 32), torch.zeros(1, 1, 9, 9)
    for arguments in ((*inputs[..., :16], mask), (*inputs, mask == 0), (*inputs, mask[:, :, :1]), inputs):
        with attention.SkipMasked():
            found = functional.scaled_dot_product_attention(*arguments)
        assert found.equal(functional.scaled_dot_product_attention(*arguments))
    inputs[1, 0, 0, 4, 7] = torch.nan
    with on_kernel(1), attention.SkipMasked():
        found = functional.scaled_dot_product_attention(*inputs, mask)
    assert (found[0, 0].isnan().all(), found[0, 1].isfinite().all()) == (True, True)


@needs_avx2
@pytest.mark.parametrize(("timings", "chosen"), [([1, 2, 2, 1], "int16"), ([1, 2] * 3, "float32")])
def test_one_slow_timing_does_not_settle_the_precision(tmp_path, monkeypatch, timings, chosen):
    left = iter(timings)
    monkeypatch.setattr(probing, "race", lambda *_: [[next(left)]])
    monkeypatch.setattr(Device, "lower_precisions", lambda _: ["int16"])
    monkeypatch.setattr(quantize, "_FEW_WEIGHTS", 0)
    assert Local(models.save_classifier(tmp_path / "m"), precision="auto").info.precision == chosen


@needs_avx2
@pytest.mark.parametrize(
    ("flag", "compiler", "weights", "tried"),
    [
        ("avx512_bf16", "g++", 0.02, ["int16"]),
        ("avx512_bf16", "/nonexistent", 0.02, ["int16", "bfloat16"]),
        ("amx_bf16", "g++", 0.02, ["bfloat16"]),
        ("amx_bf16", "g++", 0.6, ["bfloat16", "int16"]),  # which bfloat16 rounds too coarsely
    ],
)
def test_auto_puts_int16_before_bfloat16_except_on_amx(tmp_path, monkeypatch, flag, compiler, weights, tried):
    monkeypatch.setattr(machine, "cpu_flags", lambda: ["avx2", "fma", flag])
    monkeypatch.setattr(probing, "speedup", lambda *_: 2)
    monkeypatch.setattr(quantize, "_FEW_WEIGHTS", 0)
    monkeypatch.setenv("CXX", compiler)
    info = Local(models.save_classifier(tmp_path / "m", initializer_range=weights), precision="auto").info
    assert ([each.precision for each in info.precisions], info.precision) == (tried, tried[-1])


def test_the_polynomial_is_gelu():
    x = torch.cat([torch.linspace(-8, 8, 10_001), torch.tensor([-1e9, 1e9, torch.nan])])
    with activation.PolynomialGelu():
        found, other = functional.gelu(x), functional.gelu(x, approximate="tanh")
    assert not found[:-1].equal(functional.gelu(x)[:-1])
    torch.testing.assert_close(found, functional.gelu(x), atol=4e-5, rtol=1e-5, equal_nan=True)
    assert other[:-1].equal(functional.gelu(x, approximate="tanh")[:-1])


@pytest.mark.parametrize(("precision", "most"), [pytest.param("int16", 0.005, marks=needs_avx2), ("int8", 0.2)])
def test_an_encoder_reports_its_error_and_keeps_its_answers(demo, tmp_path, precision, most):
    served = Local(demo, precision=precision, cache_dir=tmp_path)
    [trial] = served.info.precisions
    assert (served.info.precision, trial.outcome) == (precision, "passed")
    assert 1e-5 < trial.error < most
    assert f"{precision} moves the output by" in served.info.warnings[0]
    for text, answer in zip(TEXTS, served({"inputs": TEXTS}), strict=True):
        assert_right(demo, text, answer, most / 10)


def test_a_generator_in_int8_says_what_it_said_before(tmp_path):
    served = Local(models.downloaded(models.DISTILGPT2), precision="int8", cache_dir=tmp_path)
    assert (served.info.precision, served.info.layout) == ("int8", "pooled")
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
    assert served.info.precision == "float32"
    assert "int8 is not used, and the model runs in float32: it moves the output by" in served.info.warnings[-1]
    assert served({"inputs": TEXTS, **body}) == Local(folder)({"inputs": TEXTS, **body})

    tried = []
    monkeypatch.setattr(quantize, "Int8Linear", lambda *_: tried.append(1) or 1 / 0)
    assert (Local(folder, precision="int8").info.precisions[0].cached, tried) == (True, [])
    again = Local(folder, Plan("eager", remember=False), precision="int8")  # as `safeserve check` starts
    assert (again.info.precisions[0].cause, tried) == ("ZeroDivisionError: division by zero", [1])


@needs_avx2
def test_without_a_compiler_auto_keeps_float32(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "lower_precisions", lambda _: [])
    monkeypatch.setenv("CXX", "/nonexistent")
    served = Local(demo, precision="auto", cache_dir=tmp_path)
    assert (served.info.precision, served.info.kernels) == ("float32", b"")
    assert "No working C++ compiler" in served.info.precisions[0].cause


@pytest.mark.large
@pytest.mark.parametrize("generator", [False, True])
def test_int8_compiles(demo, tmp_path, generator):
    with harness.safeserve(models.DISTILGPT2 if generator else demo, tmp_path, "--precision=int8") as server:
        status = server.wait(settled=True)
        assert (status["precision"], status["mode"]) == ("int8", "aot"), status
        [answer] = server.post({"inputs": TEXTS[0]}).json()
        assert answer["generated_text"] if generator else np.isfinite(answer["score"])
