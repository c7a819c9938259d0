"""The hot path: some tokens of each sequence in, each sequence's next logits out."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.decoder.attention import Sources, Stepper
from safeserve.engine.decoder.kv_cache import IDS, OWNERS, PADDING, POSITIONS, SLOTS, SOURCE, KVCache
from safeserve.engine.decoder.prompts import GenerationTask
from safeserve.engine.device import Device
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Mode

MAX_BATCH_SIZE = 64
_SMALLEST_SPAN = 256

_owners = itertools.count(1)


def default_prefill_tokens(device: Device) -> int:
    """A prefill step holds up every running sequence, so it is smaller than an encoder's."""
    return device.batch_tokens // 4


@dataclass
class CacheEntry:
    """One sequence's place in the KV cache."""

    ids: list[int]  # grows as the sequence does
    source: list[int]
    cached: int = 0  # how many of the ids have their keys and values in the cache
    owner: int = field(default_factory=_owners.__next__)

    @property
    def pending(self) -> int:
        return len(self.ids) - self.cached

    @property
    def pending_source(self) -> list[int]:
        return [] if self.cached else self.source


@dataclass(frozen=True)
class Runner:
    task: GenerationTask
    device: Device
    stepper: Stepper
    kv_cache: KVCache
    mode: Mode  # takes the decode steps, which hold one token of each sequence
    beat: Beat | None = None

    @torch.no_grad()
    def __call__(self, parts: list[tuple[CacheEntry, int]]) -> torch.Tensor:
        """Runs so many more tokens of each entry. If this raises, the entries and the cache are as they were."""
        self.kv_cache.compact()
        before = self.kv_cache.table.copy()
        try:
            grid = np.concatenate([self._place(entry, count) for entry, count in parts], axis=1)
            joining = [entry for entry, _ in parts if entry.pending_source]
            picks = np.cumsum([count for _, count in parts]) - 1
            # A step that is larger than the probe's needs the beats that eager gives between layers.
            compiled_prefill = default_prefill_tokens(self.device) if self.mode.runs_prefill else 0
            if joining or grid.shape[1] > len(parts) + compiled_prefill:
                sources = self._encode(joining) if joining else None
                inputs = map(self._tensor, (grid, self.kv_cache.table[:, : self.kv_cache.span], picks))
                logits = self._fetch(self.stepper(*inputs, self.kv_cache.tensors, sources, self.beat))
            else:
                logits = self.decode(grid, self.kv_cache.table, self.kv_cache.span, picks)
        except BaseException:
            self.kv_cache.table[:] = before
            raise
        for entry, count in parts:
            entry.cached += count
        return logits

    @torch.no_grad()
    def decode(
        self, grid: NDArray[Any], table: NDArray[Any], span: int, picks: NDArray[Any] | None = None
    ) -> torch.Tensor:
        rows = grid.shape[1]
        if self.mode.bucketed:
            span = next(each for each in self.spans() if each >= span)
            grid = np.pad(grid, [(0, 0), (0, (1 << (rows - 1).bit_length()) - rows)])
            grid[OWNERS, rows:] = PADDING
        inputs = [grid, table[:, :span]]
        if self.mode.runs_prefill:  # It has to be told which tokens' logits are wanted.
            inputs.append(np.arange(rows) if picks is None else picks)
        return self._fetch(self.mode(*map(self._tensor, inputs))[:rows])

    def spans(self) -> list[int]:
        powers = range(self.kv_cache.size.bit_length() + 1)
        return sorted({min(max(1 << power, _SMALLEST_SPAN), self.kv_cache.size) for power in powers})

    def _place(self, entry: CacheEntry, count: int) -> NDArray[Any]:
        grid = np.empty((4, count), dtype=np.int64)
        grid[IDS], grid[OWNERS] = entry.ids[entry.cached : entry.cached + count], entry.owner
        grid[POSITIONS] = np.arange(entry.cached, entry.cached + count)
        grid[SLOTS] = self.kv_cache.claim(entry.owner, grid[POSITIONS])
        return grid

    def _encode(self, entries: list[CacheEntry]) -> Sources:
        encoder = self.task.model.get_encoder()
        states = [encoder(input_ids=self._tensor(np.array([entry.source])))[0][0] for entry in entries]
        slots = [self.kv_cache.claim(entry.owner, np.full(len(entry.source), SOURCE)) for entry in entries]
        return Sources(torch.cat(states), self._tensor(np.concatenate(slots)))

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device.target)

    def _fetch(self, logits: torch.Tensor) -> torch.Tensor:
        # Copying waits for the device, so its errors surface here, and frees a buffer that the next step reuses.
        logits = logits[:, : self.task.vocabulary].to("cpu", torch.float32, copy=True)
        if not np.isfinite(logits.numpy().max(axis=1)).all():
            raise FloatingPointError("the model's output is not finite")
        return logits
