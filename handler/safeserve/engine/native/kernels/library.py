"""The built library, with the types of its functions. kernel.h and replay.c describe them."""

import ctypes
import functools
import os
import threading
from pathlib import Path

from safeserve.core import machine
from safeserve.engine.native.kernels import levels
from safeserve.families.operations import Activation

ACTIVATIONS: dict[Activation | None, int] = {None: 0, "gelu": 1, "gelu_tanh": 2, "silu": 3}
_ADDRESS, _INTEGER = ctypes.c_void_p, ctypes.c_int64


class AttentionOptions(ctypes.Structure):
    _fields_ = (
        *((name, _ADDRESS) for name in ("rotations", "bias", "positions", "buckets")),
        *((name, _INTEGER) for name in ("heads", "key_heads", "size", "causal", "window", "farthest", "bucket_count")),
    )


class Cache(ctypes.Structure):
    _fields_ = (("keys", _ADDRESS), ("values", _ADDRESS), ("blocks", _ADDRESS), ("most_blocks", _INTEGER))


class Operand(ctypes.Structure):
    _fields_ = tuple((name, _INTEGER) for name in ("place", "first", "width", "stride"))


class Instruction(ctypes.Structure):
    _fields_ = (
        *((name, _INTEGER) for name in ("kind", "picked")),
        *((name, Operand) for name in ("out", "x", "second", "third")),
        *(("weights", _ADDRESS * 3), ("numbers", _INTEGER * 2), ("epsilon", ctypes.c_double)),
    )


class Pass(ctypes.Structure):
    _fields_ = (
        ("arena", _ADDRESS),
        *((name, _INTEGER) for name in ("room", "tokens", "picked")),
        *(
            ("indices", _ADDRESS * 4),
            ("spans", _ADDRESS),
            ("texts", _INTEGER),
            ("cache", _ADDRESS),
            ("blocks", _ADDRESS),
        ),
        *((name, _INTEGER) for name in ("most_blocks", "threads")),
    )


class Kernels:
    """The library and its threads. Only one thread at a time may call it."""

    def __init__(self, library: Path) -> None:
        # From memory, so that a running engine depends on no file, and on no mount that allows execution.
        descriptor = os.memfd_create("safeserve-kernel")
        os.write(descriptor, library.read_bytes())
        self._library = loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        self.linear, self.attention = loaded.safeserve_linear, loaded.safeserve_attention
        self.layer_norm, self.rms_norm = loaded.safeserve_layer_norm, loaded.safeserve_rms_norm
        self.linear.argtypes = [_ADDRESS] * 6 + [_INTEGER] * 6
        self.attention.argtypes = [_ADDRESS] * 7 + [_INTEGER] * 6
        self.layer_norm.argtypes = [_ADDRESS] * 4 + [_INTEGER] * 2 + [ctypes.c_double, _INTEGER]
        self.rms_norm.argtypes = [_ADDRESS] * 3 + [_INTEGER] * 2 + [ctypes.c_double]
        self.use_variant = loaded.safeserve_use_variant
        self.use_variant.argtypes, self.use_variant.restype = [_INTEGER], _INTEGER
        self.replay = loaded.safeserve_replay
        self.replay.argtypes = [ctypes.POINTER(Pass), ctypes.POINTER(Instruction), _INTEGER, _INTEGER]
        self.threads = self._started = 1

    def set_threads(self, count: int) -> None:
        for number in range(self._started, count):
            threading.Thread(target=self._library.safeserve_help, args=(_INTEGER(number),), daemon=True).start()
        self.threads, self._started = count, max(count, self._started)

    def share_threads_with(self, other: ctypes.CDLL) -> None:
        """A library that has OpenMP's threads. Without them, the calling thread does all the work."""
        if start := getattr(other, "GOMP_parallel", None):
            _ADDRESS.in_dll(self._library, "safeserve_openmp").value = ctypes.cast(start, _ADDRESS).value


load_kernels = functools.cache(Kernels)


def best_library() -> Path | None:
    """For this CPU."""
    return next((level.library for level in levels.runnable(machine.cpu_flags()) if level.library.exists()), None)


def why_no_library() -> str:
    if levels.runnable(machine.cpu_flags()):
        return "its kernels have not been built from these sources, which `pip install -e .` does in a checkout"
    return "its kernels need a CPU with AVX2, or an Arm CPU with dot products"
