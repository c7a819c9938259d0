"""The kernels give NumPy's numbers at each x86 level that this CPU has, and on Arm, under qemu."""

import itertools
import platform
import re
import shutil
import subprocess
import time

import numpy as np
import pytest

from paths import ROOT
from safeserve.cache.array_file import ArrayFile
from safeserve.core import machine
from safeserve.engine.native import on_kernels
from safeserve.engine.native.kernels import levels, panels, variant
from safeserve.engine.native.kernels.library import ACTIVATIONS, Kernels, best_library
from safeserve.engine.native.on_numpy import Cached, NumpyOperations, Texts, activated
from safeserve.families.family import Linear
from safeserve.families.operations import Attention

LINEAR, ATTENTION, NORM, RMS_NORM = range(4)
ARM_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
LEVELS = {level.name: level for level in levels.LEVELS}
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def linear_cases():
    for rows, outputs, inputs, depth, activation in itertools.product(
        (1, 5, 21), (3, 70), (16, 192, 256, 400), (1, 2, 4), ACTIVATIONS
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


def largest_numbers():
    """A lone input becomes the largest int16, and equal ones give the largest sum. There are two blocks of rows."""
    x, weight = np.tile(np.float32([[1], [-1]]), (300, 448)), np.tile(np.float32([[1], [-1]]), (35, 448))
    x[::3, 1:], weight[::3, 1:] = 0, 0
    arrays = x, None, *panels.lay_out(panels.in_int16(weight, np.zeros(70, np.float32))), None
    yield LINEAR, (600, 70, 448, 2, 0), arrays, x @ weight.T, 0.2


def outputs(cases, *command):
    sent = []
    for kernel, numbers, arrays, expected, _ in cases:
        sent.append(np.array([kernel, 4 * expected.size, *numbers, *[0] * (14 - len(numbers))]).tobytes())
        for content in (b"" if each is None else each.tobytes() for each in (*arrays, *[None] * (10 - len(arrays)))):
            sent += [np.int64(len(content)).tobytes(), content]
    return np.frombuffer(subprocess.check_output(command, input=b"".join(sent), timeout=300), np.float32)


def assert_like_numpy(*command, in_variant=False):
    """With `in_variant`, the products of bytes.h or winograd.h have to give the very same bits."""
    linear = [*linear_cases(), *largest_numbers()]
    cases = [*linear, *attention_cases(), *norm_cases()]
    output = outputs(cases, *command)
    parts = np.split(output, np.cumsum([expected.size for *_, expected, _ in cases])[:-1])
    for found, (kernel, numbers, _, expected, tolerance) in zip(parts, cases, strict=True):
        np.testing.assert_allclose(found, expected.ravel(), atol=tolerance, rtol=0, err_msg=f"{kernel} {numbers}")
    if in_variant:
        found = outputs(linear, *command, "variant")
        np.testing.assert_array_equal(found, output[: len(found)])


def caller(compiler, level, folder):
    """A program that calls the package's own library."""
    source = ROOT / "tests/support/call_kernel.c"
    subprocess.run([compiler, "-O1", f"-I{levels.FOLDER}", source, level.library, "-o", folder / "run"], check=True)
    return folder / "run"


@pytest.mark.parametrize("level", levels.runnable(machine.cpu_flags()), ids=lambda level: level.name)
def test_each_level_of_this_cpu(level, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", level.needs.split)
    assert_like_numpy(caller("gcc", level, tmp_path), in_variant=level.name in ("amx", "avx512-vnni-amd"))


@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason="needs qemu-user and gcc-aarch64-linux-gnu")
@pytest.mark.parametrize(("name", "core"), [("neon", "neoverse-n1"), ("i8mm", "max")])
def test_arm(name, core, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", LEVELS[name].needs.split)
    program = caller(ARM_TOOLS[0], LEVELS[name], tmp_path)
    assert_like_numpy(ARM_TOOLS[1], "-L", "/usr/aarch64-linux-gnu", "-cpu", core, program, in_variant=True)


def with_plain_tiles(output, *more):
    flags = f"-O1 -fno-math-errno {LEVELS['amx'].options} -I{levels.FOLDER} -include {ROOT}/tests/support/plain_tiles.h"
    subprocess.run(["gcc", *flags.split(), *levels.FOLDER.glob("*.c"), *more, "-o", output], check=True)
    return output


needs_vnni = pytest.mark.skipif("avx512_vnni" not in machine.cpu_flags(), reason="the rest of that level is AVX-512")


@needs_vnni
def test_amx_with_its_tiles_in_plain_c(tmp_path):
    program = with_plain_tiles(tmp_path / "run", "-fsanitize=address", "-no-pie", ROOT / "tests/support/call_kernel.c")
    assert_like_numpy("env", "ASAN_OPTIONS=detect_leaks=0", program, in_variant=True)


@needs_vnni
@pytest.mark.skipif("amx_int8" in machine.cpu_flags(), reason="they would not fault")
def test_tiles_that_fault_are_left_out(tmp_path):
    kernels = Kernels(with_plain_tiles(tmp_path / "k.so", "-DREAL_TILES", "-shared", "-fPIC"))
    assert (kernels.use_variant(6), variant.use_if_faster(kernels)) == (6, 0)
    x, weight = normal(40, 64), normal(16, 64)
    laid_out = on_kernels.lay_out([("layer", Linear(weight, np.zeros(16, np.float32)))], "int16")
    found = on_kernels.KernelOperations(kernels, ArrayFile({}, laid_out)).linear(x, "layer")
    np.testing.assert_allclose(found, x @ weight.T, atol=0.01)


@pytest.mark.parametrize(
    ("delays", "wrong", "shared", "used"),
    [({}, None, False, 6), ({2: 0.02}, None, False, 4), ({}, 4, False, 2), ({}, None, True, 0)],
)
def test_the_variant_is_used_only_where_it_is_right_and_faster(delays, wrong, shared, used, monkeypatch):
    class WithVariant(Kernels):
        def __init__(self):
            super().__init__(best_library())
            self._real, self.linear, self.use_variant = self.linear, self._linear, self._use

        def _use(self, depths):
            self._depths = depths
            return depths

        def _linear(self, *given):
            *first, depth, _, threads = given
            time.sleep(delays.get(depth, 0) if self._depths else 0.01)
            return self._real(*first, depth, int(bool(self._depths) and depth == wrong), threads)

    kernels = WithVariant()
    monkeypatch.setattr(machine, "cpu_flags", lambda: ["sse4a"])
    monkeypatch.setattr(machine, "shares_cores", lambda: shared)
    assert variant.use_if_faster(kernels) == used


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86")
def test_avx2_uses_nothing_of_the_newer_cpu_that_built_it(tmp_path, monkeypatch):
    level = LEVELS["avx2"]
    monkeypatch.setattr(machine, "cpu_flags", level.needs.split)
    assert_like_numpy("qemu-x86_64", "-cpu", "Haswell", caller("gcc", level, tmp_path))


@pytest.mark.parametrize("level", levels.LEVELS, ids=lambda level: level.name)
def test_each_library_needs_only_the_old_images_c_library(level):
    described = subprocess.check_output(["readelf", "--dynamic", "--version-info", level.library], text=True)
    assert re.findall(r"Shared library: \[(.*)\]", described) == ["libc.so.6"]
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", described))) <= 17
