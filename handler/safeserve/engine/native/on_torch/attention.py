"""Attention within texts that share a pass: by their offsets where torch has a kernel for that, or else by a mask."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from safeserve.core.tolerances import SIXTEEN_BITS
from safeserve.engine.device import Device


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


def in_rows(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`mask` is [rows, 1 or heads, width, width], and is added to the scores."""
    # With a mask, torch 2.1's kernel gives wrong numbers for inputs that are not contiguous.
    query, key, value = (
        each.unflatten(0, (len(mask), -1)).transpose(1, 2).contiguous() for each in (query, key, value)
    )
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(0, 1)


def rows_mask(segments: Tensor, distances: Tensor | None, dtype: torch.dtype) -> Tensor:
    """From each token's text, [rows, width], and any bias by distance, [heads, 2 * farthest + 1]."""
    mask = torch.where(segments[:, None, :, None] == segments[:, None, None, :], 0.0, -torch.inf).to(dtype)
    if distances is None:
        return mask
    places = torch.arange(segments.shape[1], device=segments.device)
    return mask + distances[:, places[None, :] - places[:, None] + distances.shape[1] // 2]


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
    mask = rows_mask(torch.tensor([[1] * 5 + [2] + [3] * 10], device=device.target), None, torch.float32)
    expected = in_rows(mask, *joined.float().unbind(1))
    try:
        return bool(
            (kernel(spans, spans, *joined.unbind(1)) - expected).norm() < SIXTEEN_BITS.vectors * expected.norm()
        )
    except RuntimeError:
        if not device.usable():
            raise
        return False
