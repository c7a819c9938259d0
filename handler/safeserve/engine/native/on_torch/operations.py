"""The operations on torch's tensors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from safeserve.engine.device import Device
from safeserve.engine.heartbeat import Beat
from safeserve.families.family import Floats, Linear, Weights
from safeserve.families.operations import Activation, Attention

# What stands for `texts` here. It takes the queries, keys and values, each [tokens, heads, size], and the layer.
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class TorchOperations:
    def __init__(self, weights: Weights, device: Device, dtype: torch.dtype, beat: Beat = lambda: None) -> None:
        def tensor(array: Floats) -> Tensor:
            return torch.from_numpy(array).to(device.target, dtype)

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

    def linear(self, x: Tensor, layer: str, activation: Activation | None = None) -> Tensor:
        out = functional.linear(x, *self._linears[layer])
        return _ACTIVATIONS[activation](out) if activation else out

    def thirds(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = x.chunk(3, dim=1)
        return query, key, value

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        return x.add_(other)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        x = _ACTIVATIONS[activation](x)
        return x if times is None else x.mul_(times)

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
        """The runner has made `texts` for these options, since a mask or a rotation serves every layer."""
        assert callable(texts)
        output: Tensor = texts(*(each.unflatten(1, (-1, options.size)) for each in (query, key, value)), layer)
        self._beat()
        return output.flatten(1)
