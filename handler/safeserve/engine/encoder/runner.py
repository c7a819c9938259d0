"""The hot path: windows of tokens in, and each one's vectors out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.layouts import PADDED, SINGLE
from safeserve.encoders.network import IDS, POSITIONS, SEGMENTS, TYPES, Batch, NetworkEncoder
from safeserve.engine.device import Device
from safeserve.engine.encoder.packing import Arrangement, Packer, Shape
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Mode
from safeserve.engine.watch import Watch
from safeserve.models.tokenizer import Encoding
from safeserve.tasks.base import Task


@dataclass(frozen=True)
class Runner:
    task: Task[Any]
    encoder: NetworkEncoder
    device: Device
    packer: Packer
    mode: Mode
    beat: Beat | None = None

    @property
    def budget(self) -> int:
        return self.packer.budget

    @property
    def compiled(self) -> bool:
        return self.mode.compiled

    def __call__(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        longest = self.packer.max_tokens
        found = {place: self._run_alone(text) for place, text in enumerate(texts) if len(text.ids) > longest}
        places = [place for place in range(len(texts)) if place not in found]
        shared = [texts[place] for place in places]
        for arrangement in self.packer.arrange([len(text.ids) for text in shared]) if shared else ():
            order = (places[index] for row in arrangement.rows for index in row)
            found.update(zip(order, self.run(shared, arrangement), strict=True))
            if self.beat:
                self.beat()
        return [found[place] for place in range(len(texts))]

    @torch.no_grad()
    def run(self, texts: list[Encoding], arrangement: Arrangement) -> list[NDArray[Any]]:
        """One forward pass. Each text gets [1, size] or [picks, size], in the arrangement's order."""
        batch = self.lay_out(texts, arrangement)
        return self._by_text(self.encoder.vectors(self.mode(batch.grid), batch, self.packer.layout), batch)

    @torch.no_grad()
    def _run_alone(self, text: Encoding) -> NDArray[Any]:
        """A text that is longer than any in the probe runs as it would in its library: eagerly, and unpadded."""
        layout = SINGLE if self.packer.layout == SINGLE else PADDED
        batch = self.lay_out([text], Arrangement([[0]], Shape(1, len(text.ids))))
        with Watch(self.beat):
            vectors = self.encoder.vectors(self.encoder.network(layout)(batch.grid), batch, layout)
        return self._by_text(vectors, batch)[0]

    def _by_text(self, vectors: torch.Tensor, batch: Batch) -> list[NDArray[Any]]:
        # Copying waits for the device, so its errors surface here, and frees a buffer that the next pass reuses.
        result = vectors.to("cpu", torch.float32, copy=True).numpy()
        if not np.isfinite(result).all():
            raise FloatingPointError("the model's output is not finite")
        if self.encoder.per_token:
            return np.split(result, np.cumsum(batch.counts.tolist()[:-1], dtype=int))
        return list(result[:, None])

    def lay_out(self, texts: list[Encoding], arrangement: Arrangement) -> Batch:
        bounds, (rows, width) = self.encoder.tokenizer.bounds, arrangement.shape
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
                if bounds.first_position and bounds.first_position - 1 in text.ids:
                    cells[POSITIONS] = _positions_around_padding(cells[IDS], bounds.first_position - 1)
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


def _positions_around_padding(ids: NDArray[Any], pad_id: int) -> NDArray[Any]:
    """RoBERTa and its kin do not count a padding token, even one that a caller has typed."""
    counted = ids != pad_id
    return pad_id + np.cumsum(counted) * counted
