"""The operations through the C in kernels/. What that lacks is left to NumPy."""

import ctypes
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from safeserve.cache.array_file import ArrayFile, Arrays
from safeserve.core.errors import Failure
from safeserve.engine.encoder.long_pass import LONG_TEXT
from safeserve.engine.heartbeat import Beat
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.library import ACTIVATIONS, AttentionOptions, Cache, Kernels
from safeserve.engine.native.on_numpy import Array, NumpyOperations, Texts, activated
from safeserve.engine.probing import Rejected
from safeserve.families.family import Family, Floats, Linear, Weights
from safeserve.families.operations import Activation, Attention, Tokens

_BIAS_MARGIN = 16  # The kernel reads so far past a text's end.
_LINE = 64  # bytes in a line of the CPU's cache
_OVERWRITTEN = Failure("its weights were written to, in the cache", "Check the cache's disk.", stale=True, outside=True)


def lay_out(weights: Weights, precision: str, seen: Mapping[str, Floats] = {}) -> Arrays:
    """int8 needs what each layer has `seen`, and leaves the others in int16."""
    arrays: Arrays = {}
    for name, each in weights:
        if not isinstance(each, Linear):
            arrays[name] = np.ascontiguousarray(each)
            continue
        if precision == "float32" or name.startswith("head."):
            layer = panels.in_float32(_padded(each.weight), each.bias)
        elif precision == "int16" or name not in seen:
            layer = panels.in_int16(_padded(each.weight), each.bias)
        else:
            layer = panels.in_int8(_padded(each.weight), each.bias, _padded(seen[name]))
        arrays[f"{name}.panels"], arrays[f"{name}.columns"] = panels.lay_out(layer)
        arrays[f"{name}.shape"] = np.array([*each.weight.shape, 4 // layer.weight.itemsize])
        if layer.balance is not None:
            arrays[f"{name}.balance"] = layer.balance
    return arrays


def _padded(matrix: Floats) -> Floats:
    extra = -matrix.shape[1] % panels.PANEL
    return np.pad(matrix, ((0, 0), (0, extra))) if extra else matrix


class _Panels(NamedTuple):
    addresses: tuple[int | None, ...]  # of the panels, the columns and the balance
    outputs: int
    inputs: int
    depth: int


class KernelOperations(NumpyOperations):
    """The kernels trust their addresses, so every shape is checked here."""

    def __init__(self, kernels: Kernels, weights: ArrayFile, beat: Beat = lambda: None) -> None:
        super().__init__(weights.arrays, beat)
        self._kernels, self._weights = kernels, weights
        self._addresses = {name: array.ctypes.data for name, array in weights.arrays.items()}
        self._described: dict[Attention, tuple[AttentionOptions, float]] = {}
        self._linears = {
            name: _Panels(
                tuple(self._addresses.get(f"{name}.{part}") for part in ("panels", "columns", "balance")),
                *weights.arrays[f"{name}.shape"].tolist(),
            )
            for name in (each.removesuffix(".shape") for each in weights.arrays if each.endswith(".shape"))
        }

    def run(self, family: Family, tokens: Tokens[Array]) -> Floats:
        self._check_weights()  # Reading a file that was cut short would crash.
        output = super().run(family, tokens)
        self._check_weights()
        return output

    def _check_weights(self) -> None:
        if not self._weights.unchanged():
            raise Rejected(_OVERWRITTEN)

    def set_threads(self, count: int) -> None:
        self._kernels.set_threads(count)

    def linear(
        self, x: Floats, layer: str, activation: Activation | None = None, times: Floats | None = None
    ) -> Floats:
        if activation not in ACTIVATIONS:
            return activated(self.linear(x, layer), activation, times)
        addresses, outputs, inputs, depth = self._linears[layer]
        _require(x.shape[1] == inputs and (times is None or times.shape == (len(x), outputs)), layer)
        if len(x) > LONG_TEXT:
            self._beat()
        x, (out, address) = _padded(x), _empty(len(x), outputs)
        numbers = len(x), outputs, x.shape[1], depth, ACTIVATIONS[activation], self._kernels.threads
        if self._kernels.linear(_address(x), None if times is None else _address(times), *addresses, address, *numbers):
            raise MemoryError("out of memory")
        return out

    def layer_norm(self, x: Floats, norm: str, epsilon: float, plus: Floats | None = None) -> Floats:
        _require((plus is None or x.shape == plus.shape) and self._arrays[norm].shape == (2, x.shape[1]), norm)
        given = _address(x)
        out, address = _empty(*x.shape) if plus is None else (x, given)
        addresses = given, None if plus is None else _address(plus), self._addresses[norm], address
        self._kernels.layer_norm(*addresses, *x.shape, epsilon, self._kernels.threads)
        return out

    def rms_norm(self, x: Floats, norm: str, epsilon: float) -> Floats:
        [size] = self._arrays[norm].shape
        _require(x.shape[1] % size == 0, norm)
        out, address = _empty(*x.shape)
        self._kernels.rms_norm(_address(x), self._addresses[norm], address, x.size // size, size, epsilon)
        return out

    def attention(
        self, query: Floats, key: Floats, value: Floats, texts: object, options: Attention, layer: int
    ) -> Floats:
        assert isinstance(texts, Texts)
        self.layer, tokens, heads = layer, len(query), options.heads
        if options not in self._described:
            self._described[options] = self._describe(options)
        described, longest = self._described[options]
        fits = query.shape[1] == heads * options.size and texts.offsets[-1] == tokens and texts.longest <= longest
        fits = fits and key.shape == value.shape == (tokens, options.key_heads * options.size)
        _require(fits and key.strides == value.strides and query.strides[1] == key.strides[1] == 4, "attention")
        cache = None
        if cached := texts.cached:  # The runner has checked the blocks.
            keys, values = cached.arrays[2 * layer : 2 * layer + 2]
            fits = keys.shape[1:] == (options.key_heads, options.size)
            _require(fits and options.causal and not options.bias and not options.positions, "the KV cache")
            cache = ctypes.byref(
                Cache(_address(keys), _address(values), _address(cached.blocks), cached.blocks.shape[1])
            )
        out, address = _empty(*query.shape)
        addresses = query.ctypes.data, key.ctypes.data, value.ctypes.data, _address(texts.spans), cache, address
        numbers = query.strides[0] // 4, key.strides[0] // 4, len(texts.spans)
        at_once = 1 if tokens > LONG_TEXT and len(texts.spans) == 1 else heads  # so that a long pass can pause
        for first in range(0, heads, at_once):
            if self._kernels.attention(
                ctypes.byref(described), *addresses, *numbers, first, at_once, self._kernels.threads
            ):
                raise MemoryError("out of memory")
            self._beat()
        return out

    def _describe(self, options: Attention) -> tuple[AttentionOptions, float]:
        """For the kernel. With it comes the longest text that their tables have room for."""
        heads, key_heads, size, arrays = options.heads, options.key_heads, options.size, self._arrays
        _require(heads % key_heads == 0 and not (options.bias and options.positions), "attention")
        longest, farthest, bucket_count = math.inf, 0, 0
        if options.rotations:
            longest = len(arrays[options.rotations])
            _require(arrays[options.rotations].shape[1] == size and size % 2 == 0, options.rotations)
        if options.bias:
            farthest = arrays[options.bias].shape[1] // 2
            longest = min(longest, farthest - _BIAS_MARGIN)
            _require(arrays[options.bias].shape == (heads, 2 * farthest + 1), options.bias)
        if options.positions:
            assert options.buckets
            buckets, bucket_count = arrays[options.buckets], arrays[options.positions].shape[2]
            longest, farthest = min(longest, len(buckets) // 2), len(buckets) // 2
            fits = arrays[options.positions].shape == (2, key_heads, bucket_count, size) and heads == key_heads
            _require(fits and np.diff([0, *buckets, bucket_count - 1]).min() >= 0, options.positions)
        tables = options.rotations, options.bias, options.positions, options.buckets
        numbers = heads, key_heads, size, options.causal, options.window or 0, farthest, bucket_count
        return AttentionOptions(*(self._addresses[name] if name else None for name in tables), *numbers), longest


def _require(fits: bool, where: str) -> None:
    if not fits:
        raise ValueError(f"the weights of {where} do not have the shape that config.json gives")


def _address(array: Array) -> int:
    """It raises for an array that is not contiguous, and takes a third of the time of `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def _empty(rows: int, columns: int) -> tuple[Floats, int]:
    """With its address. NumPy's own arrays do not start at a cache line, and then every wide store touches two."""
    block = np.empty(rows * columns * 4 + _LINE, dtype=np.uint8)
    address = _address(block)
    return np.ndarray((rows, columns), np.float32, block, -address % _LINE), address + -address % _LINE
