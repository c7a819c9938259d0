"""The operations in plain NumPy. They are the specification that the kernels and torch's operations are held to."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.cache.array_file import Arrays
from safeserve.core.task_names import CLASSIFICATION
from safeserve.engine.encoder.activations import relu, sigmoid
from safeserve.engine.generator.kv_cache import slots_of
from safeserve.engine.heartbeat import Beat
from safeserve.families.family import Family, Floats, Linear, Weights
from safeserve.families.operations import Activation, Attention, Tokens

Array = NDArray[Any]  # floats, or indices
Indices = NDArray[np.int64]
_QUERIES = 256  # at a time, so that memory grows no faster than the text


@dataclass(frozen=True)
class Cached:
    """The part of the KV cache that belongs to a step's sequences."""

    arrays: list[Floats]  # keys and values by turns, each [slots, key heads, size]
    lengths: Indices  # [texts]: how many of each sequence's tokens are there already
    blocks: Indices  # [texts, most blocks]


@dataclass(frozen=True)
class Texts:
    offsets: Indices  # where each text starts, and then where the last one ends
    cached: Cached | None = None

    @functools.cached_property
    def spans(self) -> Indices:
        """[texts, 3]: each text's first token, its number of tokens, and how many came before those."""
        counts = np.diff(self.offsets)
        return np.stack([self.offsets[:-1], counts, self.cached.lengths if self.cached else 0 * counts], axis=1)

    @functools.cached_property
    def longest(self) -> int:
        return int((self.spans[:, 1] + self.spans[:, 2]).max())


def _gelu(x: Floats) -> Floats:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is as exact as float32."""
    z = np.abs(x) / np.float32(math.sqrt(2))
    t = 1 / (1 + np.float32(0.3275911) * z)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = series * np.exp(-z * z) / 2
    return x * np.where(x < 0, tail, 1 - tail)


_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "relu": relu,
    "tanh": np.tanh,
}


def activated(x: Floats, activation: Activation | None, times: Floats | None) -> Floats:
    x = _ACTIVATIONS[activation](x) if activation else x
    return x if times is None else x * times


def lay_out(weights: Weights) -> Arrays:
    arrays: Arrays = {}
    for name, each in weights:
        arrays |= (
            {f"{name}.weight": each.weight, f"{name}.bias": each.bias} if isinstance(each, Linear) else {name: each}
        )
    return arrays


class NumpyOperations:
    def __init__(self, arrays: Arrays, beat: Beat = lambda: None) -> None:
        self._arrays, self._beat = arrays, beat
        self.layer = 0  # how far the forward pass has come

    def with_beat(self, beat: Beat) -> "NumpyOperations":
        """For a forward pass that takes turns with others."""
        own = copy.copy(self)
        own._beat, own.layer = beat, 0
        return own

    def run(self, family: Family, tokens: Tokens[Array]) -> Floats:
        states = self.body(family, tokens)
        if family.task == CLASSIFICATION and family.classifies == "mean":
            assert isinstance(tokens.texts, Texts)
            firsts, counts, _ = tokens.texts.spans.T
            states = np.add.reduceat(states, firsts) / counts[:, None].astype(np.float32)
        return family.head(self, states)

    def body(self, family: Family, tokens: Tokens[Array]) -> Floats:
        return family.body(self, tokens)

    def set_threads(self, count: int) -> None:
        """NumPy has its own."""

    def look_up(self, table: str, rows: Array) -> Floats:
        return self._arrays[table].take(rows, axis=0)

    def take(self, x: Floats, tokens: Array) -> Floats:
        return x.take(tokens, axis=0)

    def linear(
        self, x: Floats, layer: str, activation: Activation | None = None, times: Floats | None = None
    ) -> Floats:
        self._beat()
        return activated(x @ self._arrays[f"{layer}.weight"].T + self._arrays[f"{layer}.bias"], activation, times)

    def thirds(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        size = x.shape[1] // 3
        return x[:, :size], x[:, size : 2 * size], x[:, 2 * size :]

    def add(self, x: Floats, other: Floats) -> Floats:
        x += other
        return x

    def with_neighbours(self, x: Floats, positions: Array) -> Floats:
        follows = (positions > 0)[:, None]
        before, after = np.where(follows, np.roll(x, 1, axis=0), 0), np.roll(np.where(follows, x, 0), -1, axis=0)
        return np.concatenate([before, x, after], axis=1)

    def layer_norm(self, x: Floats, norm: str, epsilon: float, plus: Floats | None = None) -> Floats:
        gains, shifts = self._arrays[norm]
        total = x if plus is None else x + plus
        centred = total - total.mean(axis=1, keepdims=True)
        return centred / np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + epsilon) * gains + shifts

    def rms_norm(self, x: Floats, norm: str, epsilon: float) -> Floats:
        gains = self._arrays[norm]
        rows = x.reshape(-1, len(gains))
        return (rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + epsilon) * gains).reshape(x.shape)

    def attention(
        self, query: Floats, key: Floats, value: Floats, texts: object, options: Attention, layer: int
    ) -> Floats:
        assert isinstance(texts, Texts)
        self.layer, outputs = layer, []
        for text, (first, count, before) in enumerate(texts.spans.tolist()):
            queries, keys, values = (
                each[first : first + count].reshape(count, -1, options.size) for each in (query, key, value)
            )
            asking = seen = np.arange(before, before + count)  # positions
            if options.rotations:
                turns = self._arrays[options.rotations][asking]
                queries, keys = _rotated(queries, turns), _rotated(keys, turns)
            if texts.cached:
                all_keys, all_values = texts.cached.arrays[2 * layer : 2 * layer + 2]
                slots = slots_of(texts.cached.blocks[text], before + count)
                all_keys[slots[asking]], all_values[slots[asking]] = keys, values
                seen = np.arange(max(0, before - options.window + 1) if options.window else 0, before + count)
                keys, values = all_keys[slots[seen]], all_values[slots[seen]]
            for start in range(0, count, _QUERIES):
                some = slice(start, start + _QUERIES)
                near = _in_reach(asking[some], seen, options)
                distances = asking[some, None] - seen[None, near]
                outputs.append(self._attend(queries[some], keys[near], values[near], distances, options))
                self._beat()
        return np.concatenate(outputs)

    def _attend(self, queries: Floats, keys: Floats, values: Floats, distances: Indices, options: Attention) -> Floats:
        """Of one text, each [tokens, heads, size]. `distances` is [queries, keys]."""
        count, queries, keys = len(queries), queries.transpose(1, 0, 2), keys.transpose(1, 2, 0)
        scores = (queries.reshape(options.key_heads, -1, options.size) @ keys).reshape(options.heads, count, -1)
        if options.positions and options.buckets:
            table = self._arrays[options.buckets]
            buckets = table[None, distances + len(table) // 2]
            for_queries, for_keys = self._arrays[options.positions][:, :, buckets.min() : buckets.max() + 1]
            scores += np.take_along_axis(queries @ for_queries.transpose(0, 2, 1), buckets - buckets.min(), axis=2)
            scores += np.take_along_axis(for_keys @ keys, buckets - buckets.min(), axis=1)
        scores /= math.sqrt(options.size)
        if options.bias:
            table = self._arrays[options.bias]
            scores += table[:, distances + table.shape[1] // 2]
        if options.causal:
            scores[:, distances < 0] = -np.inf
        if options.window:
            scores[:, np.abs(distances) >= options.window] = -np.inf
        shares = np.exp(scores - scores.max(axis=2, keepdims=True))
        shares /= shares.sum(axis=2, keepdims=True)
        mixed = shares.reshape(options.key_heads, -1, len(values)) @ values.transpose(1, 0, 2)
        return mixed.reshape(options.heads, count, -1).transpose(1, 0, 2).reshape(count, -1)


def _in_reach(asking: Indices, seen: Indices, options: Attention) -> slice:
    """The keys that any of these queries may see. Both are given by their positions, which follow each other."""
    reach = options.window - 1 if options.window else seen[-1]
    last = asking[-1] if options.causal else asking[-1] + reach
    return slice(max(0, asking[0] - reach - seen[0]), last + 1 - seen[0])


def _rotated(x: Floats, turns: Floats) -> Floats:
    """Each number in the first half of a head makes a pair with its like in the second."""
    (first, second), (cosines, sines) = np.split(x, 2, axis=2), np.split(turns[:, None], 2, axis=2)
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=2)
