"""Our C kernels give torch's numbers, and stay within their buffers."""

import contextlib
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paths import ROOT
from properties import examples
from safeserve.core import machine
from safeserve.engine.device import Device
from safeserve.engine.native.kernels import levels, panels
from safeserve.engine.stock import kernel_linear
from safeserve.engine.stock.kernel_linear import KernelLinear

needs_avx2 = pytest.mark.skipif(not Device().runs_kernels, reason="the kernels need AVX2")
each_width = pytest.mark.parametrize("level", [0, -1], ids=["best", "plainest"])


@contextlib.contextmanager
def on_kernel(count, level=0):
    kernel_linear.use(levels.runnable(machine.cpu_flags())[level].library)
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
def test_the_kernel_gives_torchs_product(level, rows, outputs, inputs, kind, size, whole, threads):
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
    with on_kernel(threads, level):
        found = KernelLinear((panels.in_int16 if whole else panels.in_float32)(weight.numpy(), bias.numpy()))(x)
    bound = (2e-3 if whole else 2e-4) * x.double().norm(dim=1)[:, None] * weight.double().norm(
        dim=1
    ) + 1e-6 * bias.abs()
    assert ((found - (x.double() @ weight.double().T + bias)).abs() <= bound).all()


@needs_avx2
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [np.int16, np.int8])
def test_the_kernel_keeps_a_nan_to_its_own_row(bad, dtype):
    x, ones = torch.ones(3, 64), np.ones(5, np.float32)
    layer = KernelLinear(panels.Quantized(np.ones((5, 64), dtype), ones, ones))
    x[1, 4] = bad
    with on_kernel(1):
        assert layer(x).isfinite().sum(dim=1).tolist() == [5, 0, 5]
    with pytest.raises(RuntimeError):
        layer(torch.ones(2, 16))


@needs_avx2
def test_in_int16_an_outlier_spoils_only_the_inputs_of_its_own_group():
    torch.manual_seed(0)
    x, weight = torch.randn(8, 1152), torch.randn(64, 1152)
    x[:, 5], weight[:, :128] = 7_400, 0  # as large as ModernBERT's
    with on_kernel(1):
        found = KernelLinear(panels.in_int16(weight.numpy(), np.zeros(64, np.float32)))(x)
    assert (found - x @ weight.T).norm() < 1.5e-4 * found.norm()


@needs_avx2
@each_width
@pytest.mark.parametrize("inputs", [384, 576])
def test_in_int8_an_outlier_that_calibration_missed_does_little_harm(level, inputs, monkeypatch):
    rng = np.random.default_rng(0)
    x, weight, seen = (rng.normal(size=(rows, inputs)).astype(np.float32) for rows in (8, 64, 100))
    x[:, 5], weight[:, 5] = 40, 0  # Without the rotation, the error is 5%.
    with on_kernel(1, level):
        monkeypatch.setattr(machine, "cpu_flags", levels.runnable(machine.cpu_flags())[level].needs.split)
        found = KernelLinear(panels.in_int8(weight, np.zeros(64, np.float32), seen))(torch.tensor(x)).numpy()
    assert np.linalg.norm(found - x @ weight.T) < 0.035 * np.linalg.norm(found)


@needs_avx2
@pytest.mark.parametrize("compiler", ["g++", "g++ -mno-avx512f -mno-sse4a -mno-avxvnni"])
def test_the_kernels_are_clean_under_the_sanitizers(compiler, tmp_path):
    sources = [ROOT / "tests/support/run_kernels.c", *Path(panels.__file__).parent.glob("*.c")]
    in_c = [word for path in sources for word in ("-xc", path)]
    flags = (
        "-O1 -g -march=native -pthread -fsanitize=address,undefined -fno-sanitize-recover=all -fno-math-errno -no-pie"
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
