"""The operations through the C in kernels/. What that lacks is left to NumPy."""

import ctypes
from collections.abc import Mapping

import numpy as np

from safeserve.cache.array_file import ArrayFile, Arrays
from safeserve.core.errors import Failure
from safeserve.engine.encoder.long_pass import LONG_TEXT
from safeserve.engine.heartbeat import Beat
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.layout import Layout, address_of, empty, require
from safeserve.engine.native.kernels.library import ACTIVATIONS, Cache, Kernels
from safeserve.engine.native.on_numpy import Array, NumpyOperations, Texts, activated
from safeserve.engine.native.recording import Recording
from safeserve.engine.probing import Rejected
from safeserve.families.family import Family, Floats, Linear, Weights
from safeserve.families.operations import Activation, Attention, Tokens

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


class KernelOperations(NumpyOperations):
    """The kernels trust their addresses, so every shape is checked here."""

    def __init__(self, kernels: Kernels, weights: ArrayFile, beat: Beat = lambda: None) -> None:
        super().__init__(weights.arrays, beat)
        self._kernels, self._weights = kernels, weights
        self._layout = Layout(weights.arrays)
        self._recordings: dict[tuple[Family, bool], Recording | None] = {}

    def run(self, family: Family, tokens: Tokens[Array]) -> Floats:
        self._check_weights()  # Reading a file that was cut short would crash.
        output = super().run(family, tokens)
        self._check_weights()
        return output

    def body(self, family: Family, tokens: Tokens[Array]) -> Floats:
        """A long text goes an operation at a time, so that it can pause between them."""
        assert isinstance(tokens.texts, Texts)
        kind = family, tokens.wanted is not None
        if kind not in self._recordings:
            try:
                self._recordings[kind] = Recording(family, self._layout, picks=kind[1])
            except NotImplementedError:
                self._recordings[kind] = None
        recording, is_long = self._recordings[kind], len(tokens.ids) > LONG_TEXT and len(tokens.texts.offsets) == 2
        return (
            recording.run(self._kernels, tokens, self._beat)
            if recording and not is_long
            else super().body(family, tokens)
        )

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
        addresses, outputs, inputs, depth = self._layout.linears[layer]
        require(x.shape[1] == inputs and (times is None or times.shape == (len(x), outputs)), layer)
        if len(x) > LONG_TEXT:
            self._beat()
        x, (out, address) = _padded(x), empty(len(x), outputs)
        numbers = len(x), outputs, x.shape[1], depth, ACTIVATIONS[activation], self._kernels.threads
        if self._kernels.linear(
            address_of(x), None if times is None else address_of(times), *addresses, address, *numbers
        ):
            raise MemoryError("out of memory")
        return out

    def layer_norm(self, x: Floats, norm: str, epsilon: float, plus: Floats | None = None) -> Floats:
        require((plus is None or x.shape == plus.shape) and self._arrays[norm].shape == (2, x.shape[1]), norm)
        given = address_of(x)
        out, address = empty(*x.shape) if plus is None else (x, given)
        addresses = given, None if plus is None else address_of(plus), self._layout.addresses[norm], address
        self._kernels.layer_norm(*addresses, *x.shape, epsilon, self._kernels.threads)
        return out

    def rms_norm(self, x: Floats, norm: str, epsilon: float) -> Floats:
        [size] = self._arrays[norm].shape
        require(x.shape[1] % size == 0, norm)
        out, address = empty(*x.shape)
        self._kernels.rms_norm(address_of(x), self._layout.addresses[norm], address, x.size // size, size, epsilon)
        return out

    def attention(
        self, query: Floats, key: Floats, value: Floats, texts: object, options: Attention, layer: int
    ) -> Floats:
        assert isinstance(texts, Texts)
        self.layer, tokens, heads = layer, len(query), options.heads
        described, longest = self._layout.described(options)
        fits = query.shape[1] == heads * options.size and texts.offsets[-1] == tokens and texts.longest <= longest
        fits = fits and key.shape == value.shape == (tokens, options.key_heads * options.size)
        require(fits and key.strides == value.strides and query.strides[1] == key.strides[1] == 4, "attention")
        cache = None
        if cached := texts.cached:  # The runner has checked the blocks.
            keys, values = cached.arrays[2 * layer : 2 * layer + 2]
            self._layout.require_cache_fits(options, keys, values)
            cache = ctypes.byref(
                Cache(address_of(keys), address_of(values), address_of(cached.blocks), cached.blocks.shape[1])
            )
        out, address = empty(*query.shape)
        addresses = query.ctypes.data, key.ctypes.data, value.ctypes.data, address_of(texts.spans), cache, address
        numbers = query.strides[0] // 4, key.strides[0] // 4, len(texts.spans)
        at_once = 1 if tokens > LONG_TEXT and len(texts.spans) == 1 else heads  # so that a long pass can pause
        for first in range(0, heads, at_once):
            if self._kernels.attention(
                ctypes.byref(described), *addresses, *numbers, first, at_once, self._kernels.threads
            ):
                raise MemoryError("out of memory")
            self._beat()
        return out
