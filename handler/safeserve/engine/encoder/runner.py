"""The hot path: windows of tokens in, and each one's vectors out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from safeserve.core.layouts import PADDED, SINGLE
from safeserve.encoders.batch import Batch, lay_out
from safeserve.encoders.network import NetworkEncoder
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
        found: dict[int, NDArray[Any]] = {}
        for arrangement in self.arrange(texts):
            run = self.run if arrangement.shape.width <= self.packer.max_tokens else self._run_alone
            found.update(zip(arrangement.order, run(texts, arrangement), strict=True))
            if self.beat:
                self.beat()
        return [found[place] for place in range(len(texts))]

    def arrange(self, texts: list[Encoding]) -> Iterator[Arrangement]:
        """A text that is longer than any in the probe gets a pass of its own."""
        shared = []
        for place, text in enumerate(texts):
            if len(text.ids) > self.packer.max_tokens:
                yield Arrangement([[place]], Shape(1, len(text.ids)))
            else:
                shared.append(place)
        for rows, shape in self.packer.arrange([len(texts[place].ids) for place in shared]) if shared else ():
            yield Arrangement([[shared[index] for index in row] for row in rows], shape)

    @torch.no_grad()
    def run(self, texts: list[Encoding], arrangement: Arrangement) -> list[NDArray[Any]]:
        """One forward pass. Each text gets [1, size] or [picks, size], in the arrangement's order."""
        batch = self.lay_out(texts, arrangement)
        vectors = self.encoder.vectors(self.mode(self.grid(batch)), batch, self.packer.layout)
        return batch.by_text(vectors, self.encoder.per_token)

    @torch.no_grad()
    def _run_alone(self, texts: list[Encoding], arrangement: Arrangement) -> list[NDArray[Any]]:
        """As in the model's library: eagerly, and unpadded."""
        layout = SINGLE if self.packer.layout == SINGLE else PADDED
        batch = self.lay_out(texts, arrangement)
        with Watch(self.beat):
            vectors = self.encoder.vectors(self.encoder.network(layout)(self.grid(batch)), batch, layout)
        return batch.by_text(vectors, self.encoder.per_token)

    def lay_out(self, texts: list[Encoding], arrangement: Arrangement) -> Batch:
        members = [[texts[index] for index in row] for row in arrangement.rows]
        return lay_out(members, *arrangement.shape, self.encoder.tokenizer.bounds)

    def grid(self, batch: Batch) -> torch.Tensor:
        return self.device.upload(batch.grid)
