"""A generator's attention on torch's operations. Each sequence gathers its own keys and values from the KV cache."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from safeserve.engine.native.on_torch.attention import Spans, VariableLength
from safeserve.engine.native.on_torch.operations import Attend, TorchOperations, Turns, rotated
from safeserve.families.family import Family
from safeserve.families.operations import Attention, Tokens


@dataclass(frozen=True)
class CachedAttention:
    """Heads that share their keys become more queries of one head, so that the keys are never repeated."""

    family: Family
    operations: TorchOperations
    cache: list[Tensor]  # keys and values by turns, each [slots, key heads, size]
    kernel: VariableLength | None

    def run(self, tokens: Tokens[Tensor]) -> Tensor:
        return self.family.head(self.operations, self.family.body(self.operations, tokens))

    def in_view(self, slots: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """Those of a sequence that its last `count` tokens can see."""
        window = self.family.attention.window
        return slots[-(window + count - 1) :] if window else slots

    def one_by_one(self, positions: Tensor, slots: list[Tensor], counts: list[int]) -> Attend:
        """`slots` has those of each sequence, and the last `count` of them are new."""
        new, turns = torch.cat([own[-count:] for own, count in zip(slots, counts, strict=True)]), self._turns(positions)
        masks = [_causal(count, own, self.family.attention.window) for own, count in zip(slots, counts, strict=True)]

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Attention, layer: int) -> Tensor:
            queries, outputs = self._store(query, key, value, layer, new, turns).split(counts), []
            for own, asking, mask in zip(slots, queries, masks, strict=True):
                keys, values = (each.transpose(0, 1)[None] for each in self._gather(layer, own))
                count, groups = len(asking), asking.shape[2]
                folded = asking.permute(1, 2, 0, 3).flatten(1, 2)[None].contiguous()
                allowed = None if mask is None else mask.repeat(groups, 1)
                output = functional.scaled_dot_product_attention(
                    folded, keys.contiguous(), values.contiguous(), allowed
                )
                outputs.append(output[0].unflatten(1, (groups, count)).permute(2, 0, 1, 3).flatten(1))
            return torch.cat(outputs)

        return attend

    def decode(self, grid: Tensor, slots: Tensor, offsets: Tensor) -> Tensor:
        """The logits for one token of each sequence, as a function of tensors, which a CUDA graph can hold.

        `grid` has their ids, positions and slots. `slots` has each sequence's in turn, and `offsets` their starts.
        """
        ids, positions, new = grid
        turns, numbers = self._turns(positions), torch.arange(len(offsets), dtype=torch.int32, device=offsets.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Attention, layer: int) -> Tensor:
            assert self.kernel
            asking = self._store(query, key, value, layer, new, turns).transpose(
                1, 2
            )  # [rows, groups, key heads, size]
            groups = asking.shape[1]
            spans = Spans(numbers * groups, groups), Spans(offsets, len(slots))
            output = self.kernel(*spans, asking.flatten(0, 1), *self._gather(layer, slots))
            return output.unflatten(0, (-1, groups)).transpose(1, 2).flatten(1)

        return self.run(Tokens(ids, positions, ids, attend))

    def _turns(self, positions: Tensor) -> Turns | None:
        table = self.family.attention.rotations
        return self.operations.turns(table, positions) if table else None

    def _store(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, slots: Tensor, turns: Turns | None
    ) -> Tensor:
        """Returns the queries, as [tokens, key heads, groups, size]."""
        key_heads = self.cache[2 * layer].shape[1]
        if turns:
            query, key = rotated(query, turns), rotated(key, turns)
        self.cache[2 * layer].index_copy_(0, slots, key)
        self.cache[2 * layer + 1].index_copy_(0, slots, value)
        return query.unflatten(1, (key_heads, -1))

    def _gather(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache[2 * layer].index_select(0, slots), self.cache[2 * layer + 1].index_select(0, slots)


def _causal(count: int, slots: Tensor, window: int | None) -> Tensor | None:
    if count == 1:
        return None
    allowed = slots.new_ones((count, len(slots)), dtype=torch.bool).tril(len(slots) - count)
    return allowed.triu(len(slots) - count - window + 1) if window else allowed
