"""The hot path: tokens in, one vector per text out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.device import Device, Forward
from safeserve.engine.encoder.packing import PACKED, Arrangement, Packer
from safeserve.tasks.task import IDS, POSITIONS, SEGMENTS, TYPES, Batch, Task
from safeserve.tasks.tokenizing import Tokens


@dataclass(frozen=True)
class Runner:
    task: Task
    device: Device
    packer: Packer
    forward: Forward

    def __call__(self, texts: list[Tokens]) -> NDArray[Any]:
        parts, order = [], []
        for arrangement in self.packer.arrange([len(text.ids) for text in texts]):
            parts.append(self.run(texts, arrangement))
            order += [index for row in arrangement.rows for index in row]
        return np.concatenate(parts)[np.argsort(order)]

    @torch.no_grad()
    def run(self, texts: list[Tokens], arrangement: Arrangement) -> NDArray[Any]:
        """One forward pass. The vectors come in the arrangement's order."""
        batch = self.lay_out(texts, arrangement)
        vectors = self.task.vectors(self.forward(batch.grid), batch, self.packer.layout == PACKED)
        # Copying waits for the device, so its errors surface here, and frees a buffer that the next pass reuses.
        result = vectors.to("cpu", torch.float32, copy=True).numpy()
        if not np.isfinite(result).all():
            raise FloatingPointError("the model's output is not finite")
        return result

    def lay_out(self, texts: list[Tokens], arrangement: Arrangement) -> Batch:
        bounds = self.task.prepare.bounds
        grid = np.zeros((4, *arrangement.shape), dtype=np.int64)
        grid[IDS], grid[POSITIONS] = bounds.pad_id, bounds.first_position
        starts, lengths = [], []
        for row, members in enumerate(arrangement.rows):
            start = 0
            for index in members:
                ids, types, _ = texts[index]
                starts.append(row * arrangement.shape.width + start)
                lengths.append(len(ids))
                cells = grid[:, row, start : start + len(ids)]
                cells[IDS] = ids
                cells[POSITIONS] += np.arange(len(ids))
                cells[SEGMENTS] = len(starts)
                if types:
                    cells[TYPES] = types
                start += len(ids)
        arrays = (grid, np.array(starts), np.array(lengths))
        return Batch(*(torch.from_numpy(array).to(self.device.target) for array in arrays))
