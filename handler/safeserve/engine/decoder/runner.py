"""The hot path: some tokens of each sequence in, each sequence's next logits out."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.decoder.attention import IDS, OWNERS, POSITIONS, SLOTS, SOURCE, Sources, Stepper
from safeserve.engine.decoder.kv_cache import PADDING, Pool
from safeserve.engine.decoder.prompts import Generation
from safeserve.engine.device import Device, Forward
from safeserve.engine.heartbeat import Beat

MOST_ROWS = 64
_SMALLEST_SPAN = 256

_owners = itertools.count(1)


def usual_prefill(device: Device) -> int:
    """A step of prompts holds up every running sequence, so it is smaller than an encoder's."""
    return device.batch_tokens // 4


@dataclass
class Row:
    ids: list[int]  # grows as the sequence does
    source: list[int]
    cached: int = 0  # how many of the ids are in the pool
    owner: int = field(default_factory=_owners.__next__)

    @property
    def unread(self) -> int:
        return len(self.ids) - self.cached

    @property
    def unread_source(self) -> list[int]:
        return [] if self.cached else self.source


@dataclass(frozen=True)
class Runner:
    task: Generation
    device: Device
    stepper: Stepper
    pool: Pool
    forward: Forward  # takes the steps that hold one token of each sequence
    bucketed: bool = False
    reads_prompts: bool = False  # it takes the others too, and is told which tokens' logits are wanted
    beat: Beat | None = None

    @torch.no_grad()
    def __call__(self, parts: list[tuple[Row, int]]) -> torch.Tensor:
        """Reads so many more tokens of each row. If this raises, the rows and the pool are as they were."""
        self.pool.compact()
        before = self.pool.table.copy()
        try:
            grid = np.concatenate([self._place(row, count) for row, count in parts], axis=1)
            joining = [row for row, _ in parts if row.unread_source]
            picks = np.cumsum([count for _, count in parts]) - 1
            # A step that is larger than the probe's needs the beats that eager gives between layers.
            if joining or grid.shape[1] > len(parts) + self.reads_prompts * usual_prefill(self.device):
                sources = self._encode(joining) if joining else None
                inputs = map(self._tensor, (grid, self.pool.table[:, : self.pool.span], picks))
                logits = self._fetch(self.stepper(*inputs, self.pool.tensors, sources, self.beat))
            else:
                logits = self.decode(grid, self.pool.table, self.pool.span, picks)
        except BaseException:
            self.pool.table[:] = before
            raise
        for row, count in parts:
            row.cached += count
        return logits

    @torch.no_grad()
    def decode(
        self, grid: NDArray[Any], table: NDArray[Any], span: int, picks: NDArray[Any] | None = None
    ) -> torch.Tensor:
        rows = grid.shape[1]
        wanted = [np.arange(rows) if picks is None else picks] * self.reads_prompts
        if self.bucketed:
            span = next(each for each in self.spans() if each >= span)
            grid = np.pad(grid, [(0, 0), (0, (1 << (rows - 1).bit_length()) - rows)])
            grid[OWNERS, rows:] = PADDING
        return self._fetch(self.forward(*map(self._tensor, (grid, table[:, :span], *wanted)))[:rows])

    def spans(self) -> list[int]:
        powers = range(self.pool.size.bit_length() + 1)
        return sorted({min(max(1 << power, _SMALLEST_SPAN), self.pool.size) for power in powers})

    def _place(self, row: Row, count: int) -> NDArray[Any]:
        grid = np.empty((4, count), dtype=np.int64)
        grid[IDS], grid[OWNERS] = row.ids[row.cached : row.cached + count], row.owner
        grid[POSITIONS] = np.arange(row.cached, row.cached + count)
        grid[SLOTS] = self.pool.claim(row.owner, grid[POSITIONS])
        return grid

    def _encode(self, rows: list[Row]) -> Sources:
        encoder = self.task.model.get_encoder()
        states = [encoder(input_ids=self._tensor(np.array([row.source])))[0][0] for row in rows]
        slots = [self.pool.claim(row.owner, np.full(len(row.source), SOURCE)) for row in rows]
        return Sources(torch.cat(states), self._tensor(np.concatenate(slots)))

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device.target)

    def _fetch(self, logits: torch.Tensor) -> torch.Tensor:
        # Copying waits for the device, so its errors surface here, and frees a buffer that the next step reuses.
        logits = logits[:, : self.task.vocabulary].to("cpu", torch.float32, copy=True)
        if not np.isfinite(logits.numpy().max(axis=1)).all():
            raise FloatingPointError("the model's output is not finite")
        return logits
