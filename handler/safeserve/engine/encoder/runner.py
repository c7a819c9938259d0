"""The hot path: windows of tokens in, and each one's vectors out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.device import Device
from safeserve.engine.encoder.packing import Arrangement, Packer
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Mode
from safeserve.models.tokenizer import Encoding
from safeserve.tasks.base import IDS, POSITIONS, SEGMENTS, TYPES, Batch, Task


@dataclass(frozen=True)
class Runner:
    task: Task[Any]
    device: Device
    packer: Packer
    mode: Mode
    beat: Beat | None = None

    def __call__(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        found: dict[int, NDArray[Any]] = {}
        for arrangement in self.packer.arrange([len(text.ids) for text in texts]):
            order = (index for row in arrangement.rows for index in row)
            found.update(zip(order, self.run(texts, arrangement), strict=True))
            if self.beat:
                self.beat()
        return [found[index] for index in range(len(texts))]

    @torch.no_grad()
    def run(self, texts: list[Encoding], arrangement: Arrangement) -> list[NDArray[Any]]:
        """One forward pass. Each text gets [1, size] or [picks, size], in the arrangement's order."""
        batch = self.lay_out(texts, arrangement)
        vectors = self.task.vectors(self.mode(batch.grid), batch, self.packer.layout)
        # Copying waits for the device, so its errors surface here, and frees a buffer that the next pass reuses.
        result = vectors.to("cpu", torch.float32, copy=True).numpy()
        if not np.isfinite(result).all():
            raise FloatingPointError("the model's output is not finite")
        if self.task.per_token:
            return np.split(result, np.cumsum(batch.counts.tolist()[:-1], dtype=int))
        return list(result[:, None])

    def lay_out(self, texts: list[Encoding], arrangement: Arrangement) -> Batch:
        bounds, (rows, width) = self.task.tokenizer.bounds, arrangement.shape
        grid = np.zeros((4, rows * width), dtype=np.int64)
        grid[IDS], grid[POSITIONS] = bounds.pad_id, bounds.first_position
        steps, starts, picks = np.arange(width), [], []
        for row, members in enumerate(arrangement.rows):
            start = row * width
            for text in (texts[index] for index in members):
                length = len(text.ids)
                starts.append(start)
                picks.append(start + (steps[:length] if text.picks is None else steps[list(text.picks)]))
                cells = grid[:, start : start + length]
                cells[IDS] = text.ids
                cells[POSITIONS] += steps[:length]
                cells[SEGMENTS] = len(starts)
                if text.types:
                    cells[TYPES] = text.types
                start += length
        arrays = (
            grid.reshape(4, rows, width),
            np.array(starts),
            np.array(list(map(len, picks))),
            np.concatenate(picks),
        )
        return Batch(*(torch.from_numpy(array).to(self.device.target) for array in arrays))
