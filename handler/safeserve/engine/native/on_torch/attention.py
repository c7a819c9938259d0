"""Attention within texts that share a pass: by their offsets where torch has a kernel for that, or else by a mask."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from safeserve.core.tolerances import SIXTEEN_BITS
from safeserve.engine.device import Device
from safeserve.engine.native.on_torch.operations import TorchOperations, Turns, rotated
from safeserve.families.operations import Attention

_QUERIES = 512  # at a time, so that a mask grows no faster than the text


class Spans(NamedTuple):
    offsets: Tensor  # int32: where each text starts, and then where the last one ends. A text may be empty.
    longest: int  # at most


# The queries' and the keys' spans; then queries, keys and values, each [tokens, heads, size].
VariableLength = Callable[[Spans, Spans, Tensor, Tensor, Tensor], Tensor]


def flash(asking: Spans, seen: Spans, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    lengths = asking.offsets, seen.offsets, asking.longest, seen.longest
    return torch.ops.aten._flash_attention_forward(query, key, value, *lengths, 0.0, False, False)[0]


def efficient(asking: Spans, seen: Spans, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    operation = torch.ops.aten._efficient_attention_forward.default
    takes_both = any(each.name == "max_seqlen_k" for each in operation._schema.arguments)  # torch 2.1 does not
    lengths = asking.offsets, seen.offsets, asking.longest, *([seen.longest] if takes_both else [])
    return operation(query[None], key[None], value[None], None, *lengths, 0.0, 0, False)[0][0]


def fits_a_kernel(options: Attention) -> bool:
    """Those that take offsets are used only for plain attention."""
    return not (options.causal or options.window or options.bias or options.positions)


class WithinTexts:
    """An encoder's attention for one forward pass. `segments` has the number of each token's text, [rows, width]."""

    def __init__(
        self,
        operations: TorchOperations,
        segments: Tensor,
        positions: Tensor,
        by_offsets: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self._operations, self._segments, self._positions, self._by_offsets = (
            operations,
            segments,
            positions,
            by_offsets,
        )
        self._turns: dict[str, Turns] = {}
        self._masks: dict[Attention, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Attention, layer: int) -> Tensor:
        if table := options.rotations:
            if table not in self._turns:
                self._turns[table] = self._operations.turns(table, self._positions)
            query, key = rotated(query, self._turns[table]), rotated(key, self._turns[table])
        if (groups := options.heads // options.key_heads) > 1:
            key, value = (each[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2) for each in (key, value))
        if self._by_offsets:
            return self._by_offsets(query, key, value)
        rows, width = self._segments.shape
        query, key, value = (each.unflatten(0, (rows, width)).transpose(1, 2) for each in (query, key, value))
        outputs = [self._attend(query, key, value, options, start) for start in range(0, width, _QUERIES)]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2).flatten(0, 1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Attention, start: int) -> Tensor:
        """For the queries from `start` on, and the keys in their reach. All three are [rows, heads, width, size]."""
        width, end = query.shape[2], start + _QUERIES
        reach = options.window - 1 if options.window else width
        asking, seen = slice(start, end), slice(max(0, start - reach), end if options.causal else end + reach)
        # With a mask, torch 2.1's kernel gives wrong numbers for inputs that are not contiguous.
        query, key, value = (
            query[:, :, asking].contiguous(),
            key[:, :, seen].contiguous(),
            value[:, :, seen].contiguous(),
        )
        shared = options._replace(positions=None)  # Only that differs from layer to layer.
        mask = self._masks[shared] if shared in self._masks else self._mask(options, asking, seen, query.dtype)
        if width <= _QUERIES:
            self._masks[shared] = mask
        if options.positions and options.buckets:
            buckets = self._by_distance(options.buckets, asking, seen).expand(*query.shape[:3], -1)
            for_queries, for_keys = self._operations.tables[options.positions] / math.sqrt(options.size)
            mask = mask + (query @ for_queries.mT).gather(3, buckets) + (for_keys @ key.mT).gather(2, buckets)
        return functional.scaled_dot_product_attention(query, key, value, mask)

    def _mask(self, options: Attention, asking: slice, seen: slice, dtype: torch.dtype) -> Tensor:
        """[rows, 1 or heads, queries, keys], which is added to the scores."""
        allowed = self._segments[:, None, asking, None] == self._segments[:, None, None, seen]
        if options.causal:
            allowed &= self._distances(asking, seen) >= 0
        if options.window:
            allowed &= self._distances(asking, seen).abs() < options.window
        mask = torch.where(allowed, 0.0, -torch.inf).to(dtype)
        return mask + self._by_distance(options.bias, asking, seen) if options.bias else mask

    def _distances(self, asking: slice, seen: slice) -> Tensor:
        places = torch.arange(self._segments.shape[1], device=self._segments.device)
        return places[asking, None] - places[None, seen]

    def _by_distance(self, name: str, asking: slice, seen: slice) -> Tensor:
        table = self._operations.tables[name]
        return table[..., self._distances(asking, seen) + table.shape[-1] // 2]


def find_kernel(device: Device, dtype: torch.dtype, heads: int, size: int) -> VariableLength | None:
    """The best that this torch and GPU have for these heads. They are private to torch, so each is tried out first."""
    sm, halves = device.gpu.sm if device.gpu else 0, dtype != torch.float32
    candidates = [flash] if halves and sm >= 80 else []
    candidates += [efficient] if sm >= (80 if dtype == torch.bfloat16 else 70) else []
    works = functools.partial(_works, device=device, dtype=dtype, heads=heads, size=size)
    return next(filter(works, candidates), None) if size % 8 == 0 else None


def _works(kernel: VariableLength, device: Device, dtype: torch.dtype, heads: int, size: int) -> bool:
    joined = torch.randn(16, 3, heads, size, generator=torch.Generator().manual_seed(0)).to(device.target, dtype)
    spans = Spans(torch.tensor([0, 5, 6, 16, 16], dtype=torch.int32, device=device.target), 16)
    texts = torch.tensor([1] * 5 + [2] + [3] * 10, device=device.target)
    query, key, value = joined.float().permute(1, 2, 0, 3)[:, None].contiguous()
    expected = functional.scaled_dot_product_attention(query, key, value, texts[:, None] == texts)[0].transpose(0, 1)
    try:
        return bool(
            (kernel(spans, spans, *joined.unbind(1)) - expected).norm() < SIXTEEN_BITS.vectors * expected.norm()
        )
    except RuntimeError:
        if not device.usable():
            raise
        return False
