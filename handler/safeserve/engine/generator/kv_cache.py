"""The KV cache: the keys and values of every sequence, in blocks of slots, with one slot for each token.

A full block is known by a digest of its scope and of all the tokens up to its end. So sequences of one scope that begin
alike share their blocks, and a later prompt finds those of an earlier one until their room is needed.
"""

import hashlib
import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 16  # slots
MAX_BATCH_SIZE = 64
# Admission counts tokens, and a sequence and its source may each end with a block that is almost empty.
SPARE_SLOTS = BLOCK * (1 + 2 * MAX_BATCH_SIZE)
ZERO_SLOT, UNREAD_SLOT = 0, 1  # A padding token reads the first, and writes to the second. Their block is nobody's.


@dataclass(eq=False)
class CacheEntry:
    """One sequence's place in the KV cache."""

    ids: list[int]  # grows as the sequence does
    source: list[int]
    shares: bool = False  # it may take other sequences' blocks, and they its own
    scope: str = ""  # It shares only with those of the same.
    cached: int = 0  # how many of the ids have their keys and values in the cache
    reused: int = 0  # how many of those it took from others
    blocks: list[int] = field(default_factory=list)
    source_blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.ids) - self.cached

    @property
    def pending_source(self) -> list[int]:
        return [] if self.cached else self.source

    def slots(self, count: int) -> NDArray[np.int64]:
        return slots_of(self.blocks, count)

    def source_slots(self) -> NDArray[np.int64]:
        return slots_of(self.source_blocks, len(self.source))

    def digest(self, block: int) -> bytes:
        while (start := len(self.digests) * BLOCK) <= block * BLOCK:
            before = self.digests[-1] if self.digests else hashlib.sha256(ascii(self.scope).encode()).digest()
            self.digests.append(hashlib.sha256(before + np.array(self.ids[start : start + BLOCK]).tobytes()).digest())
        return self.digests[block]


def slots_of(blocks: list[int] | NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return (np.array(blocks, dtype=np.int64)[:, None] * BLOCK + np.arange(BLOCK)).ravel()[:count]


class KVCache:
    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        zeros: Callable[[tuple[int, ...]], Any],
        tokens: int,
        idle_tokens: float,
    ) -> None:
        """`zeros` makes NumPy's arrays or torch's tensors. `idle_tokens` bounds the prefixes that nobody is using."""
        blocks = math.ceil((tokens + SPARE_SLOTS) / BLOCK)
        self.size = blocks * BLOCK
        self.tensors = [zeros((self.size, *shape)) for shape in shapes]
        self._free = list(range(1, blocks))  # a heap: on a CPU, only the blocks that have been written take memory
        self._users: Counter[int] = Counter()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # known by a digest and used by nobody, the longest unused first
        self._most_idle = idle_tokens / BLOCK

    def reuse(self, entry: CacheEntry) -> None:
        """Takes the blocks that are known. The last token is always run, since its logits are needed."""
        while entry.shares and entry.pending > BLOCK and entry.cached == len(entry.blocks) * BLOCK:
            if (block := self._by_digest.get(entry.digest(len(entry.blocks)))) is None:
                return
            self._idle.pop(block, None)
            self._users[block] += 1
            entry.blocks.append(block)
            entry.cached += BLOCK
            entry.reused += BLOCK

    def make_room(self, entry: CacheEntry, count: int) -> None:
        """For so many more tokens. Admission has made sure that there is enough."""
        for blocks, tokens in ((entry.blocks, entry.cached + count), (entry.source_blocks, len(entry.source))):
            while len(blocks) * BLOCK < tokens:
                if not self._free:
                    self._evict()
                blocks.append(heapq.heappop(self._free))
                self._users[blocks[-1]] = 1

    def fork(self, entry: CacheEntry) -> CacheEntry:
        """A sequence that is the same so far. It shares the full blocks, and gets a copy of the last."""
        full = entry.blocks[: entry.cached // BLOCK]
        self._users.update(full)
        twin = CacheEntry(list(entry.ids), [], cached=entry.cached, blocks=full)
        self.make_room(twin, 0)
        if entry.cached % BLOCK:
            self.copy_block(entry.blocks[entry.cached // BLOCK], twin.blocks[-1])
        return twin

    def copy_block(self, block: int, first: int, count: int = 1) -> None:
        """To `count` blocks that follow each other."""
        for tensor in self.tensors:
            blocks = tensor.reshape(-1, BLOCK, *tensor.shape[1:])
            blocks[first : first + count] = blocks[[block]]

    def advance(self, entry: CacheEntry, count: int) -> None:
        """After a step that went well. So no block that holds NaN ever becomes known."""
        filled = range(entry.cached // BLOCK, (entry.cached + count) // BLOCK)
        entry.cached += count
        for place in filled if entry.shares else ():
            if (digest := entry.digest(place)) not in self._by_digest:
                self._by_digest[digest], self._digests[entry.blocks[place]] = entry.blocks[place], digest

    def release(self, entry: CacheEntry) -> None:
        for block in reversed(entry.blocks + entry.source_blocks):  # A prefix's end is evicted before its start.
            self._users[block] -= 1
            if not self._users[block] and block in self._digests:
                self._idle[block] = None
            elif not self._users[block]:
                heapq.heappush(self._free, block)
        entry.blocks, entry.source_blocks, entry.cached = [], [], 0
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        block = next(iter(self._idle))
        del self._idle[block], self._by_digest[self._digests.pop(block)]
        heapq.heappush(self._free, block)
