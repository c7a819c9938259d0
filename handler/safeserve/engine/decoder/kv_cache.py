"""The KV cache: the keys and values of every running sequence, with one slot for each token."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.device import Device

# A step's grid has these four rows, with a column for each token. The cache's table has a column for each slot, and
# uses the rows POSITIONS and OWNERS.
IDS, POSITIONS, OWNERS, SLOTS = range(4)
SOURCE = -1  # the position of a slot that holds a token of an encoder-decoder's input
PADDING = -1  # owns the first two slots, so that a padding token has something to attend to
_FREE = 0
_RESERVED = 2
_GRAIN = 64


class KVCache:
    def __init__(self, shapes: list[torch.Size], dtype: torch.dtype, tokens: int, device: Device) -> None:
        self.size = _rounded(tokens + _RESERVED)
        # One more than can be in use: a compiler would treat a view of the whole tensor as a case of its own.
        self.tensors = [device.zeros((self.size + 1, *shape), dtype) for shape in shapes]
        self.table = np.zeros((3, self.size), dtype=np.int64)
        self.table[OWNERS, :_RESERVED], self.table[POSITIONS, 1] = PADDING, SOURCE

    @property
    def span(self) -> int:
        """A step attends over this many slots."""
        return _rounded(int(np.flatnonzero(self.table[OWNERS])[-1]) + 1)

    def claim(self, owner: int, positions: NDArray[Any]) -> NDArray[Any]:
        """The lowest free slots. Admission has made sure that there are enough."""
        slots = np.flatnonzero(self.table[OWNERS] == _FREE)[: len(positions)]
        self.table[OWNERS, slots], self.table[POSITIONS, slots] = owner, positions
        return slots

    def free(self, slots: NDArray[Any]) -> None:
        self.table[:, slots] = _FREE

    def release(self, owner: int) -> None:
        self.free(np.flatnonzero(self.table[OWNERS] == owner))

    def compact(self) -> None:
        """Moves slots down once most of the span is holes."""
        used = np.flatnonzero(self.table[OWNERS])
        if 2 * _rounded(len(used)) <= _rounded(int(used[-1]) + 1):
            high, holes = used[used >= len(used)], np.flatnonzero(self.table[OWNERS, : len(used)] == _FREE)
            sources, targets = (torch.from_numpy(each).to(self.tensors[0].device) for each in (high, holes))
            for tensor in self.tensors:
                tensor.index_copy_(0, targets, tensor[sources])
            self.table[:, holes] = self.table[:, high]
            self.free(high)

    def wipe(self) -> None:
        """A mask cannot hide NaN, so after one nothing may stay, even in a free slot."""
        self.table[:, _RESERVED:] = _FREE
        for tensor in self.tensors:
            tensor.zero_()


def _rounded(slots: int) -> int:
    return -(-slots // _GRAIN) * _GRAIN
