"""Our C kernels give torch's numbers, and stay within their buffers."""

import contextlib
import multiprocessing
import os
import resource
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safeserve.engine.stock.on_kernels import attention, library, linear
from safeserve.engine.stock.on_kernels.int8 import Int8Linear
from torch.nn import functional

from paths import ROOT
from properties import examples
from safeserve.core import machine
from safeserve.diagnostics import catalogue
from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels
from safeserve.engine.stock.compiled import Aot

needs_avx2 = pytest.mark.skipif(not Device().runs_kernels, reason="the kernels need AVX2")


each_width = pytest.mark.parametrize("compiler", ["g++", "g++ -mno-avx512f -mno-sse4a"], ids=["own", "Intel's AVX2"])


@contextlib.contextmanager
def on_kernel(count, compiler="g++"):
    library.load(library._build(compiler))
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@needs_avx2
@each_width
@examples(150)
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
        if kind == "equal":
            each.fill_(-size)
        elif kind == "spike":
            each[:, 3].mul_(1e6)
        elif kind == "zero":
            each.zero_()
    with on_kernel(threads, compiler):
        found = (linear.in_int16 if whole else linear.in_float32)(weight, bias)(x)
    bound = (2e-3 if whole else 2e-4) * x.double().norm(dim=1)[:, None] * weight.double().norm(
        dim=1
    ) + 1e-6 * bias.abs()
    assert ((found - (x.double() @ weight.double().T + bias)).abs() <= bound).all()


@needs_avx2
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [np.int16, np.int8])
def test_the_kernel_keeps_a_nan_to_its_own_row(bad, dtype):
    x, ones = torch.ones(3, 64), np.ones(5, np.float32)
    layer = linear.KernelLinear(panels.Quantized(np.ones((5, 64), dtype), ones, ones))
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
@pytest.mark.slow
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
@examples(150)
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
@pytest.mark.parametrize(("compiler", "threads"), [("g++", "-pthread"), ("g++ -mno-avx512f -mno-sse4a", "-fopenmp")])
def test_the_kernels_are_clean_under_the_sanitizers(compiler, threads, tmp_path):
    sources = [ROOT / "tests/support/run_kernels.c", *Path(panels.__file__).parent.glob("*.c")]
    in_c = [word for path in sources for word in ("-xc", path)]
    flags = (
        f"-O1 -g -march=native {threads} -fsanitize=address,undefined -fno-sanitize-recover=all -fno-math-errno -no-pie"
    )
    subprocess.run(
        [*compiler.split(), f"-I{sources[-1].parent}", *flags.split(), *in_c, "-o", tmp_path / "run"], check=True
    )

    def run(*arguments):
        env = os.environ | {
            "ASAN_OPTIONS": "detect_leaks=0"
        }  # The leak check needs ptrace, which a sandbox may forbid.
        return subprocess.run([tmp_path / "run", *arguments], capture_output=True, text=True, env=env)

    done = run()
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 1000
    assert "heap-buffer-overflow" in run("short").stderr
