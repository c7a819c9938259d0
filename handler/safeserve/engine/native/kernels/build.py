"""Builds the C files in this folder for a kind of CPU, and loads the result. It needs no torch."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from safeserve.core import machine
from safeserve.core.files import key
from safeserve.core.scratch import scratch_folder

_BUILD_SECONDS = 900  # Its few seconds of work take minutes at the lowest priority on a busy machine.
_FLAGS = "-s -O2 -ffp-contract=fast -fno-math-errno -shared -fPIC"
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))


class Level(NamedTuple):
    """A kind of CPU."""

    name: str
    needs: str  # flags in /proc/cpuinfo
    options: str  # for the compiler


_AVX2 = Level("avx2", "x86_64 avx2 fma", "-mavx2 -mfma")
_AVX512 = Level(
    "avx512", f"{_AVX2.needs} avx512f avx512bw avx512vl", f"{_AVX2.options} -mavx512f -mavx512bw -mavx512vl"
)
_VNNI = Level("avx512-vnni", f"{_AVX512.needs} avx512_vnni", f"{_AVX512.options} -mavx512vnni")


def _on_amd(level: Level) -> Level:
    """Only AMD's cores have SSE4A, and linear.c reads memory in another way on them."""
    return Level(f"{level.name}-amd", f"{level.needs} sse4a", f"{level.options} -msse4a")


X86_LEVELS = (_on_amd(_VNNI), _VNNI, _AVX512, _on_amd(_AVX2), _AVX2)  # best first
NEON = Level("neon", "aarch64 asimddp", "-march=armv8.2-a+dotprod")


def levels_here() -> list[Level]:
    """Those that this CPU runs, best first."""
    flags = set(machine.cpu_flags())
    return [level for level in (*X86_LEVELS, NEON) if set(level.needs.split()) <= flags]


def compiler() -> str:
    return os.environ.get("CXX") or "g++"


@functools.cache
def source_digest() -> str:
    return key(_FLAGS, [path.read_text(encoding="utf-8") for path in _SOURCES])


@functools.cache
def _build(command: str, options: str) -> bytes:
    words = shlex.split(command)
    if not shutil.which(words[0]):
        raise FileNotFoundError(f"No working C++ compiler found: {command}")
    with scratch_folder("build") as scratch:
        library = Path(scratch, "kernel.so")
        sources = [word for path in _SOURCES if path.suffix == ".c" for word in ("-xc", str(path))]
        words += [*_FLAGS.split(), *options.split(), *sources, "-o", str(library)]
        try:
            done = subprocess.run(
                words, capture_output=True, timeout=_BUILD_SECONDS, env=os.environ | {"TMPDIR": str(scratch)}
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{command} did not finish in {_BUILD_SECONDS} s") from None
        if done.returncode:
            raise OSError(f"{command} failed: {' '.join(done.stderr.decode(errors='replace').split())[-300:]}")
        return library.read_bytes()


def portable(level: Level) -> bytes:
    """A shared library that needs nothing but the C library. It takes a few seconds."""
    return _build(compiler(), f"{level.options} -Wl,--as-needed -Wl,-Bsymbolic")


def open_library(library: bytes) -> ctypes.CDLL:
    """From memory, so that a running engine depends on no file."""
    descriptor = os.memfd_create("safeserve-kernel")
    os.write(descriptor, library)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
