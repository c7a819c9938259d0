"""The networks' operations on NumPy arrays, through the C in engine/kernels."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.cache.array_file import Arrays
from safeserve.encoders import activations
from safeserve.engine.kernels import build, panels
from safeserve.engine.native.weights import Weights

Array = NDArray[Any]
_ADDRESS, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_FUSED = {"gelu": 1}  # by their numbers in kernel.h
_AFTERWARDS: dict[str, activations.Activation] = {"tanh": np.tanh, "relu": activations.relu}  # Only heads have these.
_GATES = {"silu": (1.0, 0.0), "gelu_tanh": (1.5957691216, 0.0713548163)}  # gate.c's a and b
_LINE = 64  # bytes in a line of the CPU's cache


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
        """Only for the build without torch. The other runs on torch's threads."""
        for number in range(self._started, count):
            threading.Thread(target=self._library.safeserve_help, args=(_INTEGER(number),), daemon=True).start()
        self.threads, self._started = count, max(count, self._started)


load_kernels = functools.cache(Kernels)


def lay_out(weights: Weights, precision: str, seen: Mapping[str, Array] = {}) -> Arrays:
    """The arrays that CpuOperations takes. int8 needs what each layer has `seen`. A head stays in float32."""
    arrays = dict(weights.others)
    for name, (weight, bias) in weights.linears.items():
        if precision == "float32" or name.startswith("head."):
            layer = panels.in_float32(_padded(weight), bias)
        elif precision == "int16":
            layer = panels.in_int16(_padded(weight), bias)
        else:
            layer = panels.in_int8(_padded(weight), bias, _padded(seen[name]))
        arrays[f"{name}.panels"], arrays[f"{name}.columns"] = panels.lay_out(layer)
        arrays[f"{name}.shape"] = np.array([*weight.shape, 4 // layer.weight.itemsize])
        if layer.balance is not None:
            arrays[f"{name}.balance"] = layer.balance
    return arrays


def _padded(matrix: Array) -> Array:
    extra = -matrix.shape[1] % panels.PANEL
    return np.pad(matrix, ((0, 0), (0, extra))) if extra else matrix


class _Linear(NamedTuple):
    addresses: tuple[int | None, ...]  # of the panels, the columns and the balance
    outputs: int
    inputs: int
    depth: int


class CpuOperations:
    """The kernels trust their addresses, so every shape is checked here."""

    def __init__(self, kernels: Kernels, arrays: Arrays, epsilon: float) -> None:
        self._kernels, self._arrays, self._epsilon = kernels, arrays, epsilon
        self._addresses = {name: array.ctypes.data for name, array in arrays.items()}
        self._linears = {
            name: _Linear(
                tuple(self._addresses.get(f"{name}.{part}") for part in ("panels", "columns", "balance")),
                *arrays[f"{name}.shape"].tolist(),
            )
            for name in (each.removesuffix(".shape") for each in arrays if each.endswith(".shape"))
        }

    def look_up(self, table: str, rows: Array) -> Array:
        return self._arrays[table].take(rows, axis=0)

    def take(self, x: Array, tokens: Array) -> Array:
        return x.take(tokens, axis=0)

    def linear(self, x: Array, layer: str, activation: str | None = None) -> Array:
        addresses, outputs, inputs, depth = self._linears[layer]
        _require(x.shape[1] == inputs, layer)
        x, (out, address) = _padded(x), _empty(len(x), outputs)
        numbers = len(x), outputs, x.shape[1], depth, _FUSED.get(activation or "", 0), self._kernels.threads
        if self._kernels.linear(_address(x), *addresses, address, *numbers):
            raise MemoryError("out of memory")
        return out if activation is None or activation in _FUSED else _AFTERWARDS[activation](out)

    def add_and_norm(self, x: Array, others: list[Array], norm: str) -> Array:
        for other in others[1:]:
            x += other
        residual = others[0] if others else np.zeros_like(x)
        _require(x.shape == residual.shape and x.shape[1] == self._arrays[norm].shape[1], norm)
        addresses = (address := _address(x)), _address(residual), self._addresses[norm], address
        self._kernels.add_and_norm(*addresses, *x.shape, self._epsilon, self._kernels.threads)
        return x

    def norm(self, x: Array, norm: str) -> Array:
        weights = self._arrays[norm]
        if len(weights) == 2:
            return self.add_and_norm(x.copy(), [], norm)
        _require(x.shape[1] == weights.shape[1], norm)
        out, address = _empty(*x.shape)
        self._kernels.rms_norm(_address(x), self._addresses[norm], address, *x.shape, self._epsilon)
        return out

    def activate(self, x: Array, activation: str, times: Array | None = None) -> Array:
        _require(x.shape[1] % panels.PANEL == 0 and (times is None or times.shape == x.shape), activation)
        self._kernels.gate(_address(x), None if times is None else _address(times), x.size, *_GATES[activation])
        return x

    def cached_attention(
        self, cache: list[Array], sequences: Array, blocks: Array, query: Array, key: Array, value: Array, layer: int
    ) -> Array:
        """cached_attention.c has the shapes. The caller has checked the blocks and the positions."""
        keys, values = cache[2 * layer : 2 * layer + 2]
        _, key_heads, size = keys.shape
        _require(
            key.shape == value.shape == (len(query), key_heads * size) and query.shape[1] % key.shape[1] == 0, "keys"
        )
        given = [np.ascontiguousarray(each) for each in (query, key, value)]
        out, address = _empty(*query.shape)
        addresses = *map(_address, (*given, keys, values)), self._addresses.get("rotations")
        numbers = *blocks.shape, query.shape[1] // size, key_heads, size, self._kernels.threads
        if self._kernels.cached_attention(*addresses, _address(sequences), _address(blocks), address, *numbers):
            raise MemoryError("out of memory")
        return out

    def attention(self, query_key_value: Array, offsets: Array, heads: int) -> Array:
        """`offsets` has each text's start, and then the last one's end. The tokenizer has bounded their lengths."""
        tokens, width = query_key_value.shape
        bias = self._arrays.get("distances")
        _require(
            offsets[-1] == tokens and width % (3 * heads) == 0 and (bias is None or len(bias) == heads), "attention"
        )
        out, address = _empty(tokens, width // 3)
        addresses = _address(query_key_value), _address(offsets), self._addresses.get("distances"), address
        numbers = len(offsets) - 1, heads, width // 3 // heads, 0 if bias is None else bias.shape[1] // 2
        if self._kernels.attention(*addresses, *numbers, self._kernels.threads):
            raise MemoryError("out of memory")
        return out


def _require(fits: bool, where: str) -> None:
    if not fits:
        raise ValueError(f"the weights of {where} do not have the shape that config.json gives")


def _address(array: Any) -> int:
    """It raises for an array that is not contiguous, and takes a third of the time of `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _empty(rows: int, columns: int) -> tuple[Array, int]:
    """With its address. NumPy's own arrays do not start at a cache line, and then every wide store touches two."""
    block = np.empty(rows * columns * 4 + _LINE, dtype=np.uint8)
    address = _address(block)
    return np.ndarray((rows, columns), np.float32, block, -address % _LINE), address + -address % _LINE
