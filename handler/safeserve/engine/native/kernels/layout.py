"""Where the laid-out weights lie in memory. The kernels trust their addresses, so every shape is checked in Python."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.cache.array_file import Arrays
from safeserve.engine.native.kernels.library import AttentionOptions
from safeserve.families.family import Floats
from safeserve.families.operations import Attention

_BIAS_MARGIN = 16  # The kernel reads so far past a text's end.
_LINE = 64  # bytes in a line of the CPU's cache


class Panels(NamedTuple):
    addresses: tuple[int | None, ...]  # of the panels, the columns and the balance
    outputs: int
    inputs: int
    depth: int


class Layout:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.addresses = arrays, {name: array.ctypes.data for name, array in arrays.items()}
        self.linears = {
            name: Panels(
                tuple(self.addresses.get(f"{name}.{part}") for part in ("panels", "columns", "balance")),
                *arrays[f"{name}.shape"].tolist(),
            )
            for name in (each.removesuffix(".shape") for each in arrays if each.endswith(".shape"))
        }
        self._described: dict[Attention, tuple[AttentionOptions, float]] = {}

    def described(self, options: Attention) -> tuple[AttentionOptions, float]:
        """For the kernel. With it comes the longest text that their tables have room for."""
        if options not in self._described:
            self._described[options] = self._describe(options)
        return self._described[options]

    def require_cache_fits(self, options: Attention, *arrays: Floats) -> None:
        fits = all(each.shape[1:] == (options.key_heads, options.size) for each in arrays)
        require(fits and options.causal and not options.bias and not options.positions, "the KV cache")

    def _describe(self, options: Attention) -> tuple[AttentionOptions, float]:
        heads, key_heads, size, arrays = options.heads, options.key_heads, options.size, self.arrays
        require(heads % key_heads == 0 and not (options.bias and options.positions), "attention")
        longest, farthest, bucket_count = math.inf, 0, 0
        if options.rotations:
            longest = len(arrays[options.rotations])
            require(arrays[options.rotations].shape[1] == size and size % 2 == 0, options.rotations)
        if options.bias:
            farthest = arrays[options.bias].shape[1] // 2
            longest = min(longest, farthest - _BIAS_MARGIN)
            require(arrays[options.bias].shape == (heads, 2 * farthest + 1), options.bias)
        if options.positions:
            assert options.buckets
            buckets, bucket_count = arrays[options.buckets], arrays[options.positions].shape[2]
            longest, farthest = min(longest, len(buckets) // 2), len(buckets) // 2
            fits = arrays[options.positions].shape == (2, key_heads, bucket_count, size) and heads == key_heads
            require(fits and np.diff([0, *buckets, bucket_count - 1]).min() >= 0, options.positions)
        tables = options.rotations, options.bias, options.positions, options.buckets
        numbers = heads, key_heads, size, options.causal, options.window or 0, farthest, bucket_count
        return AttentionOptions(*(self.addresses[name] if name else None for name in tables), *numbers), longest


def require(fits: bool, where: str) -> None:
    if not fits:
        raise ValueError(f"the weights of {where} do not have the shape that config.json gives")


def address_of(array: NDArray[Any]) -> int:
    """It raises for an array that is not contiguous, and takes a third of the time of `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def empty(rows: int, columns: int) -> tuple[Floats, int]:
    """With its address. NumPy's own arrays do not start at a cache line, and then every wide store touches two."""
    block = np.empty(rows * columns * 4 + _LINE, dtype=np.uint8)
    address = address_of(block)
    return np.ndarray((rows, columns), np.float32, block, -address % _LINE), address + -address % _LINE
