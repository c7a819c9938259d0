"""The operations through the C in kernels/. What that lacks is left to NumPy."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from safeserve.cache.array_file import ArrayFile, Arrays
from safeserve.core.errors import Failure
from safeserve.engine.heartbeat import Beat
from safeserve.engine.native.kernels import build, panels
from safeserve.engine.native.on_numpy import Array, Cached, NumpyOperations, Texts
from safeserve.engine.probing import Rejected
from safeserve.families.family import Family, Floats, Linear, Weights
from safeserve.families.operations import Activation, Attention, Tokens

_ADDRESS, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_FUSED: dict[Activation | None, int] = {None: 0, "gelu": 1}  # by their numbers in kernel.h
_GATES = {"silu": (1.0, 0.0), "gelu_tanh": (1.5957691216, 0.0713548163)}  # gate.c's a and b
_LINE = 64  # bytes in a line of the CPU's cache
_OVERWRITTEN = Failure("its weights were written to, in the cache", "Check the cache's disk.", stale=True, outside=True)


class Kernels:
    """The library and its threads. Only one thread at a time may call it."""

    def __init__(self, library: bytes) -> None:
        self._library = loaded = build.open_library(library)
        self.linear, self.attention = loaded.safeserve_linear, loaded.safeserve_attention
        self.add_and_norm, self.rms_norm = loaded.safeserve_add_and_norm, loaded.safeserve_rms_norm
        self.gate, self.cached_attention = loaded.safeserve_gate, loaded.safeserve_cached_attention
        self.linear.argtypes = [_ADDRESS] * 5 + [_INTEGER] * 6
        self.attention.argtypes = [_ADDRESS] * 4 + [_INTEGER] * 5
        self.add_and_norm.argtypes = [_ADDRESS] * 4 + [_INTEGER] * 2 + [ctypes.c_double, _INTEGER]
        self.rms_norm.argtypes = [_ADDRESS] * 3 + [_INTEGER] * 2 + [ctypes.c_double]
        self.gate.argtypes = [_ADDRESS] * 2 + [_INTEGER] + [ctypes.c_double] * 2
        self.cached_attention.argtypes = [_ADDRESS] * 9 + [_INTEGER] * 6
        self.threads = self._started = 1

    def set_threads(self, count: int) -> None:
        for number in range(self._started, count):
            threading.Thread(target=self._library.safeserve_help, args=(_INTEGER(number),), daemon=True).start()
        self.threads, self._started = count, max(count, self._started)


load_kernels = functools.cache(Kernels)


def lay_out(weights: Weights, precision: str, seen: Mapping[str, Floats] = {}) -> Arrays:
    """int8 needs what each layer has `seen`."""
    arrays: Arrays = {}
    for name, each in weights:
        if not isinstance(each, Linear):
            arrays[name] = np.ascontiguousarray(each)
            continue
        if precision == "float32" or name.startswith("head."):
            layer = panels.in_float32(_padded(each.weight), each.bias)
        elif precision == "int16":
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

    def linear(self, x: Floats, layer: str, activation: Activation | None = None) -> Floats:
        addresses, outputs, inputs, depth = self._linears[layer]
        _require(x.shape[1] == inputs, layer)
        x, (out, address) = _padded(x), _empty(len(x), outputs)
        numbers = len(x), outputs, x.shape[1], depth, _FUSED.get(activation, 0), self._kernels.threads
        if self._kernels.linear(_address(x), *addresses, address, *numbers):
            raise MemoryError("out of memory")
        return self.activate(out, activation) if activation and activation not in _FUSED else out

    def activate(self, x: Floats, activation: Activation, times: Floats | None = None) -> Floats:
        if activation not in _GATES or x.size % panels.PANEL:
            return super().activate(x, activation, times)
        _require(times is None or times.shape == x.shape, activation)
        self._kernels.gate(_address(x), None if times is None else _address(times), x.size, *_GATES[activation])
        return x

    def layer_norm(self, x: Floats, norm: str, epsilon: float, plus: Floats | None = None) -> Floats:
        if plus is None:
            x, plus = np.zeros_like(x), x
        _require(x.shape == plus.shape and self._arrays[norm].shape == (2, x.shape[1]), norm)
        addresses = (address := _address(x)), _address(plus), self._addresses[norm], address
        self._kernels.add_and_norm(*addresses, *x.shape, epsilon, self._kernels.threads)
        return x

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
        tokens, heads, key_heads, size = len(query), options.heads, options.key_heads, options.size
        fits = query.shape[1] == heads * size and key.shape == value.shape == (tokens, key_heads * size)
        _require(fits and heads % key_heads == 0 and texts.offsets[-1] == tokens, "attention")
        within_window = not options.window or texts.longest <= options.window
        if within_window and texts.cached and options.causal and not options.bias:
            out = self._attend_with_cache(query, key, value, texts, texts.cached, options, layer)
        elif within_window and not (texts.cached or options.causal or options.rotations) and heads == key_heads:
            out = self._attend_in_texts(query, key, value, texts, options)
        else:
            return super().attention(query, key, value, texts, options, layer)
        self._beat()
        return out

    def _attend_in_texts(self, query: Floats, key: Floats, value: Floats, texts: Texts, options: Attention) -> Floats:
        """The tokenizer has bounded the texts' lengths."""
        joined, farthest, bias = _side_by_side(query, key, value), 0, None
        if options.bias:
            heads, width = self._arrays[options.bias].shape
            _require(heads == options.heads, options.bias)
            farthest, bias = width // 2, self._addresses[options.bias]
        out, address = _empty(*query.shape)
        numbers = len(texts.offsets) - 1, options.heads, options.size, farthest, self._kernels.threads
        if self._kernels.attention(joined.ctypes.data, _address(texts.offsets), bias, address, *numbers):
            raise MemoryError("out of memory")
        return out

    def _attend_with_cache(
        self, query: Floats, key: Floats, value: Floats, texts: Texts, cached: Cached, options: Attention, layer: int
    ) -> Floats:
        """cached_attention.c has the shapes. The runner has checked the blocks."""
        keys, values = cached.arrays[2 * layer : 2 * layer + 2]
        _require(keys.shape[1:] == (options.key_heads, options.size), "the KV cache")
        rotations = None
        if options.rotations:
            positions, size = self._arrays[options.rotations].shape
            _require(texts.longest <= positions and size == options.size, options.rotations)
            rotations = self._addresses[options.rotations]
        given = [np.ascontiguousarray(each) for each in (query, key, value)]
        out, address = _empty(*query.shape)
        addresses = *map(_address, (*given, keys, values)), rotations, _address(texts.spans), _address(cached.blocks)
        numbers = *cached.blocks.shape, options.heads, options.key_heads, options.size, self._kernels.threads
        if self._kernels.cached_attention(*addresses, address, *numbers):
            raise MemoryError("out of memory")
        return out


def _require(fits: bool, where: str) -> None:
    if not fits:
        raise ValueError(f"the weights of {where} do not have the shape that config.json gives")


def _side_by_side(query: Floats, key: Floats, value: Floats) -> Floats:
    """An array at whose address the three lie as attention.c takes them. The thirds of one array need no copy."""
    start, row = query.ctypes.data, 4 * query.shape[1]
    follow = (key.ctypes.data, value.ctypes.data) == (start + row, start + 2 * row)
    if follow and query.strides == key.strides == value.strides == (3 * row, 4):
        return query
    return np.concatenate([query, key, value], axis=1)


def _address(array: Array) -> int:
    """It raises for an array that is not contiguous, and takes a third of the time of `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def _empty(rows: int, columns: int) -> tuple[Floats, int]:
    """With its address. NumPy's own arrays do not start at a cache line, and then every wide store touches two."""
    block = np.empty(rows * columns * 4 + _LINE, dtype=np.uint8)
    address = _address(block)
    return np.ndarray((rows, columns), np.float32, block, -address % _LINE), address + -address % _LINE
