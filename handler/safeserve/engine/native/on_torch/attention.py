"""Attention within texts that share a pass: by their offsets where torch has a kernel for that, or else by a mask."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from safeserve.core.tolerances import SIXTEEN_BITS
from safeserve.diagnostics import catalogue
from safeserve.engine.device import Device
from safeserve.engine.native.on_torch.operations import TorchOperations, Turns, rotated
from safeserve.families.operations import Attention

MASKED = "masked"  # in the status, where no kernel takes offsets
_CAUSAL_FROM_THE_END = 2  # torch's CausalVariant.LOWER_RIGHT
_QUERIES = 512  # at a time, so that a mask grows no faster than the text


class Spans(NamedTuple):
    offsets: Tensor  # int32: where each text starts, and then where the last one ends. A text may be empty.
    longest: int  # at most


# The queries' and the keys' spans; queries, keys and values, each [tokens, heads, size]; and whether it is causal.
# There may be fewer key heads than heads. Causal queries are those of their text's last tokens.
VariableLength = Callable[[Spans, Spans, Tensor, Tensor, Tensor, bool], Tensor]


def flash(asking: Spans, seen: Spans, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Given single queries and grouped heads as they are, it shares each text's keys out among the GPU's cores."""
    lengths = asking.offsets, seen.offsets, asking.longest, seen.longest
    return torch.ops.aten._flash_attention_forward(query, key, value, *lengths, 0.0, causal, False)[0]


def efficient(asking: Spans, seen: Spans, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """It knows no groups. A single query's heads become more queries of one head, which spares repeating the keys."""
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and asking.longest == 1:
        folded = query.unflatten(1, (-1, groups)).transpose(1, 2).flatten(0, 1)
        output = efficient(Spans(asking.offsets * groups, groups), seen, folded, key, value, False)
        return output.unflatten(0, (-1, groups)).transpose(1, 2).flatten(1, 2)
    key, value = _repeated(key, groups), _repeated(value, groups)
    operation = torch.ops.aten._efficient_attention_forward.default
    takes_both = any(each.name == "max_seqlen_k" for each in operation._schema.arguments)  # torch 2.1 does not
    lengths = asking.offsets, seen.offsets, asking.longest, *([seen.longest] if takes_both else [])
    mask = _CAUSAL_FROM_THE_END if causal else 0
    return operation(query[None], key[None], value[None], None, *lengths, 0.0, mask, False)[0][0]


def _repeated(heads: Tensor, groups: int) -> Tensor:
    return heads if groups == 1 else heads[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2)


def fits_a_kernel(options: Attention) -> bool:
    """Those that take offsets are used only for plain attention."""
    return not (options.window or options.bias or options.positions)


class WithinTexts:
    """An encoder's attention for one forward pass. `segments` has the number of each token's text, [rows, width]."""

    def __init__(
        self,
        operations: TorchOperations,
        segments: Tensor,
        positions: Tensor,
        by_offsets: Callable[[Tensor, Tensor, Tensor, bool], Tensor] | None = None,
    ) -> None:
        self._operations, self._by_offsets = operations, by_offsets
        self._segments, self._positions = segments, positions
        self._turns: dict[str, Turns] = {}
        self._masks: dict[Attention, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Attention, layer: int) -> Tensor:
        if table := options.rotations:
            if table not in self._turns:
                self._turns[table] = self._operations.turns(table, self._positions)
            query, key = rotated(query, self._turns[table]), rotated(key, self._turns[table])
        if self._by_offsets:
            return self._by_offsets(query, key, value, options.causal)
        key, value = (_repeated(each, options.heads // options.key_heads) for each in (key, value))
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


class Trial(NamedTuple):
    """The numbers of queries and of keys of a few texts."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]


WHOLE_TEXTS = Trial((5, 1, 10, 0), (5, 1, 10, 0))
PREFILL = Trial((5, 1, 10), (5, 7, 150))
DECODE = Trial((1, 1, 1), (5, 1, 1100))  # The last is so long that flash shares its keys out.


def find_kernel(
    device: Device, dtype: torch.dtype, options: Attention, trial: Trial
) -> tuple[VariableLength | None, list[str]]:
    """The best that this torch and GPU have for this work, and why not the better ones.

    They are private to torch, so each is tried out first.
    """
    sm, halves = device.gpu.sm if device.gpu else 0, dtype != torch.float32
    candidates = [flash] if halves and sm >= 80 else []
    candidates += [efficient] if sm >= (80 if dtype == torch.bfloat16 else 70) else []
    if not candidates or options.size % 8:
        return None, [f"torch has no kernel for heads of size {options.size} in {dtype} on sm_{sm}"]
    causes: list[str] = []
    for kernel in candidates:
        if not (cause := _fault_of(kernel, device, dtype, options, trial)):
            return kernel, causes
        causes.append(f"{kernel.__name__} attention {cause}")
    return None, causes


def _fault_of(kernel: VariableLength, device: Device, dtype: torch.dtype, options: Attention, trial: Trial) -> str:
    numbers, causal = torch.Generator().manual_seed(0), options.causal and trial != DECODE
    shapes = [(sum(trial.queries), options.heads), *[(sum(trial.keys), options.key_heads)] * 2]
    query, key, value = (torch.randn(*shape, options.size, generator=numbers).to(dtype).float() for shape in shapes)
    expected = []
    for text in zip(query.split(trial.queries), key.split(trial.keys), value.split(trial.keys), strict=True):
        asking, keys, values = (_repeated(each, options.heads // each.shape[1]).transpose(0, 1) for each in text)
        allowed = torch.ones(asking.shape[1], keys.shape[1], dtype=torch.bool)
        allowed = allowed.tril(keys.shape[1] - asking.shape[1]) if causal else allowed
        scores = (asking @ keys.mT / math.sqrt(options.size)).masked_fill(~allowed, -torch.inf)
        expected.append((scores.softmax(2) @ values).transpose(0, 1))
    queries, seen = (Spans(device.upload(np.cumsum([0, *each], dtype=np.int32)), max(each)) for each in trial)
    try:
        query, key, value = (each.to(device.target, dtype) for each in (query, key, value))
        output = kernel(queries, seen, query, key, value, causal)
        errors = (output.to("cpu", torch.float32) - torch.cat(expected)).flatten(1).norm(dim=1)
    except RuntimeError as error:
        if not device.usable():
            raise
        return f"failed ({catalogue.describe(error).splitlines()[0]})"
    is_right = (errors < SIXTEEN_BITS.vectors * torch.cat(expected).flatten(1).norm(dim=1)).all()
    return "" if is_right else "gave wrong numbers"
