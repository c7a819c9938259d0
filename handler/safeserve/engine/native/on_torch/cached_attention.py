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
    family: Family
    operations: TorchOperations
    cache: list[Tensor]  # keys and values by turns, each [slots, key heads, size]
    longest: int  # sequence
    decode_kernel: VariableLength | None = None
    prefill_kernel: VariableLength | None = None

    def run(self, tokens: Tokens[Tensor]) -> Tensor:
        return self.family.head(self.operations, self.family.body(self.operations, tokens))

    def in_view(self, slots: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """Those of a sequence that its last `count` tokens can see."""
        window = self.family.attention.window
        return slots[-(window + count - 1) :] if window else slots

    def one_by_one(self, positions: Tensor, slots: list[Tensor], counts: list[int]) -> Attend:
        """`slots` has those of each sequence, and the last `count` of them are new.

        Heads that share their keys become more queries of one head, so that the keys are never repeated.
        """
        options = self.family.attention
        groups = options.heads // options.key_heads
        new, turns = torch.cat([own[-count:] for own, count in zip(slots, counts, strict=True)]), self._turns(positions)
        masks = [_causal(count, own, options.window, groups) for own, count in zip(slots, counts, strict=True)]

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Attention, layer: int) -> Tensor:
            queries, outputs = self._store(query, key, value, layer, new, turns).split(counts), []
            for own, asking, mask in zip(slots, queries, masks, strict=True):
                keys, values = (each.transpose(0, 1)[None].contiguous() for each in self._gather(layer, own))
                folded = asking.unflatten(1, (-1, groups)).permute(1, 2, 0, 3).flatten(1, 2)[None].contiguous()
                output = functional.scaled_dot_product_attention(folded, keys, values, mask)
                outputs.append(output[0].unflatten(1, (groups, len(asking))).permute(2, 0, 1, 3).flatten(1))
            return torch.cat(outputs)

        return attend

    def together(self, positions: Tensor, new: Tensor, slots: Tensor, asking: Spans, seen: Spans) -> Attend:
        """One call for all sequences. `slots` has each one's in turn, and `new` those of the queries."""
        turns, causal = self._turns(positions), asking.longest > 1
        kernel = self.prefill_kernel if causal else self.decode_kernel

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Attention, layer: int) -> Tensor:
            assert kernel
            query = self._store(query, key, value, layer, new, turns)
            return kernel(asking, seen, query, *self._gather(layer, slots), causal)

        return attend

    def decode(self, grid: Tensor, slots: Tensor, offsets: Tensor) -> Tensor:
        """The logits for one token of each sequence, as a function of tensors, which a CUDA graph can hold.

        `grid` has their ids, positions and slots. `slots` has each sequence's in turn, and `offsets` their starts.
        """
        ids, positions, new = grid
        asking = Spans(torch.arange(len(offsets), dtype=torch.int32, device=offsets.device), 1)
        attend = self.together(positions, new, slots, asking, Spans(offsets, min(len(slots), self.longest)))
        return self.run(Tokens(ids, positions, ids, attend))

    def _turns(self, positions: Tensor) -> Turns | None:
        table = self.family.attention.rotations
        return self.operations.turns(table, positions) if table else None

    def _store(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, slots: Tensor, turns: Turns | None
    ) -> Tensor:
        """Returns the queries, turned as the keys are."""
        if turns:
            query, key = rotated(query, turns), rotated(key, turns)
        self.cache[2 * layer].index_copy_(0, slots, key)
        self.cache[2 * layer + 1].index_copy_(0, slots, value)
        return query

    def _gather(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache[2 * layer].index_select(0, slots), self.cache[2 * layer + 1].index_select(0, slots)


def _causal(count: int, slots: Tensor, window: int | None, groups: int) -> Tensor | None:
    if count == 1:
        return None
    allowed = slots.new_ones((count, len(slots)), dtype=torch.bool).tril(len(slots) - count)
    return (allowed.triu(len(slots) - count - window + 1) if window else allowed).repeat(groups, 1)
