"""A generator's steps on the stock model's own layers, in any mode but native."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.generator.kv_cache import UNREAD_SLOT, ZERO_SLOT, CacheEntry
from safeserve.engine.generator.on_torch import TensorRunner
from safeserve.engine.generator.runner import Part, default_prefill_tokens, padded_rows
from safeserve.engine.heartbeat import Beat
from safeserve.engine.stock.generator.attention import IDS, OWNERS, POSITIONS, SLOTS, SOURCE, Sources, Stepper
from safeserve.engine.stock.generator.task import StockTask

_PADDING, _NOBODY = -1, -2  # owners. A padding token has two slots to attend to, and no token has the others.
_GRAIN = 64


@dataclass(frozen=True, kw_only=True)
class StockGeneratorRunner(TensorRunner):
    """The mode takes the decode steps, which hold one token of each sequence."""

    task: StockTask
    stepper: Stepper
    beat: Beat | None = None

    def forward(self, parts: list[Part]) -> torch.Tensor:
        grid, table, picks = self.lay_out(parts)
        joining = [entry for entry, _ in parts if entry.pending_source]
        # A step that is larger than the probe's needs the beats that eager gives between layers.
        compiled_prefill = default_prefill_tokens(self.device) if self.mode.runs_prefill else 0
        if joining or grid.shape[1] > len(parts) + compiled_prefill:
            sources = self._encode(joining) if joining else None
            return self.stepper(
                *map(self.device.upload, (grid, table, picks)), self.kv_cache.tensors, sources, self.beat
            )
        if self.mode.bucketed:
            grid = _padded(grid, padded_rows(len(parts)), _PADDING, UNREAD_SLOT)
            table = _padded(table, self.padded_span(table.shape[1]), _NOBODY, ZERO_SLOT)
        # One that also prefills has to be told which tokens' logits are wanted.
        inputs = (grid, table, picks) if self.mode.runs_prefill else (grid, table)
        return self.mode(*map(self.device.upload, inputs))[: len(parts)]

    def lay_out(self, parts: list[Part]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The step's tokens; the slots that they may attend to; and each part's last token."""
        grids, tables = [], [_columns(np.array([0, SOURCE]), _PADDING, ZERO_SLOT)]
        for owner, (entry, count) in enumerate(parts):
            end = entry.cached + count
            tables.append(_columns(np.arange(end), owner, entry.slots(end)))
            grids.append(tables[-1][:, entry.cached :].copy())
            grids[-1][IDS] = entry.ids[entry.cached : end]
            if entry.source:
                tables.append(_columns(np.full(len(entry.source), SOURCE), owner, entry.source_slots()))
        table = np.concatenate(tables, axis=1)
        table = _padded(table, table.shape[1] + -table.shape[1] % _GRAIN, _NOBODY, ZERO_SLOT)
        return np.concatenate(grids, axis=1), table, np.cumsum([count for _, count in parts]) - 1

    def _encode(self, entries: list[CacheEntry]) -> Sources:
        encoder = self.task.model.get_encoder()
        states = [encoder(input_ids=self.device.upload(np.array([entry.source])))[0][0] for entry in entries]
        return Sources(torch.cat(states), self.device.upload(np.concatenate([each.source_slots() for each in entries])))


def _columns(positions: NDArray[Any], owner: int, slots: NDArray[Any] | int) -> NDArray[Any]:
    columns = np.zeros((4, len(positions)), dtype=np.int64)
    columns[POSITIONS], columns[OWNERS], columns[SLOTS] = positions, owner, slots
    return columns


def _padded(columns: NDArray[Any], width: int, owner: int, slot: int) -> NDArray[Any]:
    return np.concatenate([columns, _columns(np.zeros(width - columns.shape[1]), owner, slot)], axis=1)
