"""The hot path: windows of tokens in, and each one's vectors out."""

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
        vectors = self.encoder.vectors(self.mode(self.grid(batch)), batch, self.packer.layout)
        return batch.by_text(vectors, self.encoder.per_token)

    @torch.no_grad()
    def _run_alone(self, text: Encoding) -> NDArray[Any]:
        """A text that is longer than any in the probe runs as it would in its library: eagerly, and unpadded."""
        layout = SINGLE if self.packer.layout == SINGLE else PADDED
        batch = self.lay_out([text], Arrangement([[0]], Shape(1, len(text.ids))))
        with Watch(self.beat):
            vectors = self.encoder.vectors(self.encoder.network(layout)(self.grid(batch)), batch, layout)
        return batch.by_text(vectors, self.encoder.per_token)[0]

    def lay_out(self, texts: list[Encoding], arrangement: Arrangement) -> Batch:
        members = [[texts[index] for index in row] for row in arrangement.rows]
        return lay_out(members, *arrangement.shape, self.encoder.tokenizer.bounds)

    def grid(self, batch: Batch) -> torch.Tensor:
        return torch.from_numpy(batch.grid).to(self.device.target)
