"""The kernels give NumPy's numbers at each x86 level that this CPU has, and on Arm, under qemu."""

import itertools
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.special

from paths import ROOT
from safeserve.core import machine
from safeserve.engine.native.kernels import build, panels

LINEAR, ATTENTION, NORM, RMS_NORM, GATE, CACHED_ATTENTION = range(6)
ARM_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def linear_cases():
    for rows, outputs, inputs, depth, gelu in itertools.product((1, 5, 13), (3, 70), (16, 400), (1, 2, 4), (0, 1)):
        x, weight, bias = normal(rows, inputs) + 1, normal(outputs, inputs) * 3 / inputs**0.5, normal(outputs)
        quantize = {1: panels.in_float32, 2: panels.in_int16, 4: panels.in_int8}[depth]
        layer = quantize(weight, bias, *[normal(50, inputs) + 1] * (depth == 4))
        expected = x.astype(float) @ weight.T + bias
        if gelu:
            expected *= (1 + np.vectorize(math.erf)(expected / 2**0.5)) / 2
        arrays = x, *panels.lay_out(layer), layer.balance
        yield LINEAR, (rows, outputs, inputs, depth, gelu), arrays, expected, {1: 2e-5, 2: 1e-2, 4: 0.3}[depth]


def attention_cases():
    for lengths, size, biased in itertools.product(([1], [7, 40, 2], [70]), (8, 26, 64), (False, True)):
        offsets, farthest = np.cumsum([0, *lengths]), max(lengths) + 32
        joined, bias, expected = normal(offsets[-1], 3, 2, size), normal(2, 2 * farthest + 1) * biased, []
        for text in np.split(joined.astype(float), offsets[1:-1]):
            (query, key, value), places = text.transpose(1, 2, 0, 3), np.arange(len(text))
            scores = np.exp(query @ key.transpose(0, 2, 1) / size**0.5 + bias[:, places - places[:, None] + farthest])
            expected.append((scores / scores.sum(axis=2, keepdims=True) @ value).transpose(1, 0, 2))
        arrays = joined, offsets, bias if biased else None, None
        yield ATTENTION, (len(lengths), 2, size, farthest), arrays, np.concatenate(expected), 1e-5


def norm_cases():
    for size in (3, 32, 78):
        x, residual, weights = normal(5, size) + 3, normal(5, size), normal(2, size)
        total = x.astype(float) + residual
        normed = (total - total.mean(axis=1, keepdims=True)) / np.sqrt(total.var(axis=1, keepdims=True) + 1e-5)
        yield NORM, (5, size), (x, residual, weights, None), normed * weights[0] + weights[1], 1e-5
        normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-5)
        yield RMS_NORM, (5, size), (x, weights[0], None, None), normed * weights[0], 1e-5


def generator_cases():
    x, times = normal(64) * np.float32(10) ** rng.integers(-1, 2, 64, dtype=np.int8), normal(64)
    yield GATE, (), (x, times, None, None), x * scipy.special.expit(x + 0.5 * x.astype(float) ** 3) * times, 1e-4
    for (cached, count), size in itertools.product(((0, 1), (37, 1), (0, 7), (20, 41)), (6, 64, 80)):
        query, key, value = normal(count, 4, size), normal(count, 2, size), normal(count, 2, size)
        cache, rotations, blocks = normal(2, 64, 2, size), normal(64, size) / 2, rng.permutation(4)
        turns = rotations[cached : cached + count, None]
        past = cache[:, (blocks[:, None] * 16 + np.arange(16)).ravel()[:cached]]
        keys, values = (
            np.concatenate(each).repeat(2, axis=1) for each in ((past[0], rotated(key, turns)), (past[1], value))
        )
        scores = np.exp(np.einsum("qhs,khs->hqk", rotated(query, turns), keys) / size**0.5) * np.tri(
            count, cached + count, cached
        )
        expected = np.einsum("hqk,khs->qhs", scores / scores.sum(axis=2, keepdims=True), values)
        arrays = np.concatenate([query, key, value], axis=None), cache, rotations, np.array([0, count, cached, *blocks])
        yield CACHED_ATTENTION, (count, size, 64), arrays, expected, 2e-5


def rotated(x, turns):
    (a, b), (cosines, sines) = np.split(x.astype(float), 2, axis=2), np.split(turns, 2, axis=2)
    return np.concatenate([a * cosines - b * sines, b * cosines + a * sines], axis=2)


def assert_like_numpy(*command):
    cases, sent = [*linear_cases(), *attention_cases(), *norm_cases(), *generator_cases()], []
    for kernel, numbers, arrays, expected, _ in cases:
        sent.append(np.array([kernel, 4 * expected.size, *numbers, *[0] * (10 - len(numbers))]).tobytes())
        for content in (b"" if each is None else each.tobytes() for each in arrays):
            sent += [np.int64(len(content)).tobytes(), content]
    output = np.frombuffer(subprocess.check_output(command, input=b"".join(sent), timeout=300), np.float32)
    parts = np.split(output, np.cumsum([expected.size for *_, expected, _ in cases])[:-1])
    for found, (kernel, numbers, _, expected, tolerance) in zip(parts, cases, strict=True):
        np.testing.assert_allclose(found, expected.ravel(), atol=tolerance, rtol=0, err_msg=f"{kernel} {numbers}")


def compiled(compiler, level, folder):
    own = Path(build.__file__).parent
    flags = f"-O2 -ffp-contract=fast -fno-math-errno -static {level.options} -I{own}".split()
    subprocess.run(
        [compiler, *flags, ROOT / "tests/support/call_kernel.c", *own.glob("*.c"), "-o", folder / "run"], check=True
    )
    return folder / "run"


@pytest.mark.parametrize("level", build.levels_here(), ids=lambda level: level.name)
def test_each_level_of_this_cpu(level, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", level.needs.split)
    assert_like_numpy(compiled("gcc", level, tmp_path))


@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason="needs qemu-user and gcc-aarch64-linux-gnu")
def test_neon_on_graviton_2s_core(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", build.NEON.needs.split)
    assert_like_numpy(ARM_TOOLS[1], "-cpu", "neoverse-n1", compiled(ARM_TOOLS[0], build.NEON, tmp_path))


def test_a_portable_library_needs_only_the_old_images_c_library(tmp_path):
    (tmp_path / "k.so").write_bytes(build.portable(build.X86_LEVELS[0]))
    lines = [
        line.split() for line in subprocess.check_output(["objdump", "-p", tmp_path / "k.so"], text=True).splitlines()
    ]
    assert [words[1] for words in lines if words[:1] == ["NEEDED"]] == ["libc.so.6"]
    assert max(int(words[-1].split(".")[1]) for words in lines if words and words[-1].startswith("GLIBC_")) <= 31
