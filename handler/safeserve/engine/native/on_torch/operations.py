"""The operations on torch's tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from safeserve.engine.device import Device
from safeserve.engine.heartbeat import Beat
from safeserve.families.family import Linear, Weights
from safeserve.families.operations import Activation, Attention

# What stands for `texts` here. It takes the queries, keys and values, each [tokens, heads, size], the options and
# the layer.
Attend = Callable[[Tensor, Tensor, Tensor, Attention, int], Tensor]
Turns = tuple[Tensor, Tensor]  # what `rotated` multiplies by, for each token

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def rotated(x: Tensor, turns: Turns) -> Tensor:
    """Of [tokens, heads, size]."""
    return x * turns[0] + x.roll(x.shape[2] // 2, 2) * turns[1]


class TorchOperations:
    def __init__(self, weights: Weights, device: Device, dtype: torch.dtype, beat: Beat = lambda: None) -> None:
        def tensor(array: NDArray[Any]) -> Tensor:
            return torch.from_numpy(array).to(device.target, dtype if array.dtype.kind == "f" else torch.int64)

        self._beat, words = beat, None
        self._linears: dict[str, tuple[Tensor, Tensor | None]] = {}
        self.tables: dict[str, Tensor] = {}  # and the norms
        for name, each in weights:
            if isinstance(each, Linear):
                weight = self.tables["words"] if each.weight is words else tensor(each.weight)
                self._linears[name] = weight, tensor(each.bias) if each.bias.any() else None
            else:
                self.tables[name] = tensor(each)
                words = each if name == "words" else words

    def look_up(self, table: str, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self.tables[table])

    def take(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x.index_select(0, tokens)

    def linear(
        self, x: Tensor, layer: str, activation: Activation | None = None, times: Tensor | None = None
    ) -> Tensor:
        out = functional.linear(x, *self._linears[layer])
        out = _ACTIVATIONS[activation](out) if activation else out
        return out if times is None else out.mul_(times)

    def thirds(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = x.chunk(3, dim=1)
        return query, key, value

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        return x.add_(other)

    def with_neighbours(self, x: Tensor, positions: Tensor) -> Tensor:
        starts = (positions == 0)[:, None]
        return torch.cat([x.roll(1, 0).masked_fill(starts, 0), x, x.masked_fill(starts, 0).roll(-1, 0)], dim=1)

    def turns(self, table: str, positions: Tensor) -> Turns:
        cosines, sines = self.look_up(table, positions)[:, None].chunk(2, dim=2)
        return torch.cat([cosines, cosines], dim=2), torch.cat([-sines, sines], dim=2)

    def layer_norm(self, x: Tensor, norm: str, epsilon: float, plus: Tensor | None = None) -> Tensor:
        gains, shifts = self.tables[norm]
        return functional.layer_norm(x if plus is None else x + plus, x.shape[1:], gains, shifts, epsilon)

    def rms_norm(self, x: Tensor, norm: str, epsilon: float) -> Tensor:
        gains = self.tables[norm]
        wide = x.reshape(-1, len(gains)).float()  # The squares would overflow in float16.
        normed = wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt()
        return (normed.to(x.dtype) * gains).view(x.shape)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, texts: object, options: Attention, layer: int
    ) -> Tensor:
        """The runner has made `texts`, since a mask or a rotation serves many layers."""
        assert callable(texts)
        output: Tensor = texts(*(each.unflatten(1, (-1, options.size)) for each in (query, key, value)), options, layer)
        self._beat()
        return output.flatten(1)
