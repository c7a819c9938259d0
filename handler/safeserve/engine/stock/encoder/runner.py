"""An encoder's steps on the stock model, in any mode but native."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.layouts import PADDED, SINGLE
from safeserve.engine.device import Device
from safeserve.engine.encoder.batch import Batch
from safeserve.engine.encoder.packing import Arrangement
from safeserve.engine.encoder.runner import PackingRunner, Vectors
from safeserve.engine.heartbeat import Beat
from safeserve.engine.stock.encoder.network import NetworkEncoder
from safeserve.engine.stock.watch import Watch
from safeserve.engine.tokens.tokenizer import Encoding


@dataclass(frozen=True)
class StockEncoderRunner(PackingRunner):
    encoder: NetworkEncoder
    device: Device
    beat: Beat | None = None

    def __call__(self, texts: list[Encoding]) -> Vectors:
        found: dict[int, NDArray[np.float32]] = {}
        for arrangement in self.arrange(texts):
            run = self.run if arrangement.shape.width <= self.packer.max_tokens else self._run_alone
            found.update(zip(arrangement.order, run(texts, arrangement), strict=True))
            if self.beat:
                self.beat()
        return [found[place] for place in range(len(texts))]

    @torch.no_grad()
    def run(self, texts: list[Encoding], arrangement: Arrangement) -> Vectors:
        batch = self.lay_out(texts, arrangement)
        vectors = self.encoder.vectors(self.mode(self.grid(batch)), batch, self.packer.layout)
        return batch.by_text(vectors, self.encoder.per_token)

    @torch.no_grad()
    def _run_alone(self, texts: list[Encoding], arrangement: Arrangement) -> Vectors:
        """As in the model's library: eagerly, and unpadded."""
        layout = SINGLE if self.packer.layout == SINGLE else PADDED
        batch = self.lay_out(texts, arrangement)
        with Watch(self.beat):
            vectors = self.encoder.vectors(self.encoder.network(layout)(self.grid(batch)), batch, layout)
        return batch.by_text(vectors, self.encoder.per_token)

    def grid(self, batch: Batch) -> torch.Tensor:
        return self.device.upload(batch.grid)
