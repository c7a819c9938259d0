"""The networks' operations on torch's tensors."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries, keys and values, each [tokens, heads, size]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class TorchOperations:
    linears: Mapping[str, Callable[[Tensor], Tensor]]
    others: Mapping[str, Tensor]  # tables, and norms as [2, size] or [1, size]
    epsilon: float

    def look_up(self, table: str, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self.others[table])

    def take(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x.index_select(0, tokens)

    def linear(self, x: Tensor, layer: str, activation: str | None = None) -> Tensor:
        out = self.linears[layer](x)
        return _ACTIVATIONS[activation](out) if activation else out

    def add_and_norm(self, x: Tensor, others: list[Tensor], norm: str) -> Tensor:
        gains, shifts = self.others[norm]
        return functional.layer_norm(sum(others, x), x.shape[1:], gains, shifts, self.epsilon)

    def norm(self, x: Tensor, norm: str) -> Tensor:
        if len(self.others[norm]) == 2:
            return self.add_and_norm(x, [], norm)
        wide = x.float()  # The squares would overflow in float16.
        return (wide * (wide.square().mean(1, keepdim=True) + self.epsilon).rsqrt()).to(x.dtype) * self.others[norm]

    def activate(self, x: Tensor, activation: str, times: Tensor | None = None) -> Tensor:
        x = _ACTIVATIONS[activation](x)
        return x if times is None else x.mul_(times)

    def attention(self, query_key_value: Tensor, attend: Attend, heads: int) -> Tensor:
        return attend(*query_key_value.view(len(query_key_value), 3, heads, -1).unbind(1)).flatten(1)
