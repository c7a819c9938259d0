"""The kernels give NumPy's numbers at each x86 level that this CPU has, and on Arm, under qemu."""

import itertools
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

from paths import ROOT
from safeserve.core import machine
from safeserve.engine.native.kernels import levels, panels
from safeserve.engine.native.kernels.library import ACTIVATIONS
from safeserve.engine.native.on_numpy import Cached, NumpyOperations, Texts, activated
from safeserve.families.operations import Attention

LINEAR, ATTENTION, NORM, RMS_NORM = range(4)
ARM_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def linear_cases():
    for rows, outputs, inputs, depth, activation in itertools.product(
        (1, 5, 13), (3, 70), (16, 192, 256, 400), (1, 2, 4), ACTIVATIONS
    ):
        x, weight, bias = normal(rows, inputs) + 1, normal(outputs, inputs) * 3 / inputs**0.5, normal(outputs)
        quantize = {1: panels.in_float32, 2: panels.in_int16, 4: panels.in_int8}[depth]
        layer = quantize(weight, bias, *[normal(50, inputs) + 1] * (depth == 4))
        times = np.sin(normal(rows, outputs)) if rows == 5 else None
        expected = activated(x.astype(float) @ weight.T + bias, activation, times)
        arrays, tolerance = (x, times, *panels.lay_out(layer), layer.balance), {1: 2e-5, 2: 4e-3, 4: 0.2}[depth]
        yield LINEAR, (rows, outputs, inputs, depth, ACTIVATIONS[activation]), arrays, expected, tolerance


def attention_case(options, lengths, cached=None):
    size = options.size
    tables = {
        "rotations": normal(128, size) / 2,
        "bias": normal(4, 2 * 150 + 1),
        "positions": normal(2, 4, 30, size),
        "buckets": np.sort(rng.integers(0, 30, 2 * 150 + 1)),
    }
    three = [normal(sum(lengths), heads * size) for heads in (4, options.key_heads, options.key_heads)]
    cache, blocks = normal(2, 128, options.key_heads, size), rng.permutation(8)[None]
    texts = Texts(
        np.cumsum([0, *lengths]), None if cached is None else Cached(list(cache.copy()), np.array([cached]), blocks)
    )
    arrays = [table if getattr(options, name) else None for name, table in tables.items()]
    arrays += [*three, texts.spans, *([cache, blocks] if texts.cached else [])]
    numbers = 4, options.key_heads, size, options.causal, options.window or 0, 150, 30, len(lengths)
    return ATTENTION, numbers, arrays, NumpyOperations(tables).attention(*three, texts, options, 0), 3e-5


def attention_cases():
    kinds = [
        {},
        {"bias": "bias"},
        {"positions": "positions", "buckets": "buckets"},
        {"window": 9, "rotations": "rotations"},
    ]
    for lengths, size, kind in itertools.product(([1], [7, 40, 2], [120]), (8, 26, 64), kinds):
        yield attention_case(Attention(4, 4, size, **kind), lengths)
    for (cached, count), size, window in itertools.product(((0, 1), (37, 1), (0, 7), (20, 91)), (6, 64, 80), (None, 9)):
        yield attention_case(Attention(4, 2, size, True, window, "rotations"), [count], cached)


def norm_cases():
    for size in (3, 32, 78):
        x, residual, weights = normal(5, size) + 3, normal(5, size), normal(2, size)
        total = x.astype(float) + residual
        normed = (total - total.mean(axis=1, keepdims=True)) / np.sqrt(total.var(axis=1, keepdims=True) + 1e-5)
        yield NORM, (5, size), (x, residual, weights), normed * weights[0] + weights[1], 1e-5
        normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-5)
        yield RMS_NORM, (5, size), (x, weights[0]), normed * weights[0], 1e-5


def assert_like_numpy(*command):
    cases, sent = [*linear_cases(), *attention_cases(), *norm_cases()], []
    for kernel, numbers, arrays, expected, _ in cases:
        sent.append(np.array([kernel, 4 * expected.size, *numbers, *[0] * (14 - len(numbers))]).tobytes())
        for content in (b"" if each is None else each.tobytes() for each in (*arrays, *[None] * (10 - len(arrays)))):
            sent += [np.int64(len(content)).tobytes(), content]
    output = np.frombuffer(subprocess.check_output(command, input=b"".join(sent), timeout=300), np.float32)
    parts = np.split(output, np.cumsum([expected.size for *_, expected, _ in cases])[:-1])
    for found, (kernel, numbers, _, expected, tolerance) in zip(parts, cases, strict=True):
        np.testing.assert_allclose(found, expected.ravel(), atol=tolerance, rtol=0, err_msg=f"{kernel} {numbers}")


def caller(compiler, level, folder):
    """A program that calls the package's own library."""
    source = ROOT / "tests/support/call_kernel.c"
    subprocess.run([compiler, "-O1", f"-I{levels.FOLDER}", source, level.library, "-o", folder / "run"], check=True)
    return folder / "run"


@pytest.mark.parametrize("level", levels.runnable(machine.cpu_flags()), ids=lambda level: level.name)
def test_each_level_of_this_cpu(level, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", level.needs.split)
    assert_like_numpy(caller("gcc", level, tmp_path))


@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason="needs qemu-user and gcc-aarch64-linux-gnu")
def test_neon_on_graviton_2s_core(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", levels.NEON.needs.split)
    program = caller(ARM_TOOLS[0], levels.NEON, tmp_path)
    assert_like_numpy(ARM_TOOLS[1], "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1", program)


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86")
def test_avx2_uses_nothing_of_the_newer_cpu_that_built_it(tmp_path, monkeypatch):
    [level] = [each for each in levels.LEVELS if each.name == "avx2"]
    monkeypatch.setattr(machine, "cpu_flags", level.needs.split)
    assert_like_numpy("qemu-x86_64", "-cpu", "Haswell", caller("gcc", level, tmp_path))


@pytest.mark.parametrize("level", levels.LEVELS, ids=lambda level: level.name)
def test_each_library_needs_only_the_old_images_c_library(level):
    described = subprocess.check_output(["readelf", "--dynamic", "--version-info", level.library], text=True)
    assert re.findall(r"Shared library: \[(.*)\]", described) == ["libc.so.6"]
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", described))) <= 17
