"""What the runners that have torch share: their logits are a tensor, perhaps on a GPU."""

import functools
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from safeserve.engine.device import Device
from safeserve.engine.generator.logits import CANDIDATES, Logits, Scores
from safeserve.engine.generator.runner import GeneratorRunner, Part


@dataclass(frozen=True, kw_only=True)
class TensorRunner(GeneratorRunner):
    device: Device

    @torch.no_grad()
    def run(self, parts: list[Part]) -> list[Logits]:
        return summarize(self.forward(parts)[:, : self.task.vocabulary], self.device)

    @abstractmethod
    def forward(self, parts: list[Part]) -> torch.Tensor: ...


def summarize(logits: torch.Tensor, device: Device) -> list[Logits]:
    """Of [sequences, vocabulary]. It waits for the device, so the step's errors surface here."""
    wide = logits.float()
    values, tokens = wide.topk(min(CANDIDATES, wide.shape[1]))
    totals = values[:, :1] - wide.log_softmax(1).gather(1, tokens[:, :1])  # three times as quick as logsumexp
    copied = device.download(torch.cat([values, tokens.float(), totals], dim=1))()
    if not np.isfinite(copied[:, -1]).all():
        raise FloatingPointError("the model's output is not finite")
    found = []
    for row, on_device in zip(copied, logits, strict=True):
        scores, ids = row[:-1].reshape(2, -1)
        order = np.lexsort((ids, -scores))
        copy = functools.partial(_to_host, on_device)
        found.append(Logits(ids[order].astype(np.int64), scores[order], float(row[-1]), copy))
    return found


def _to_host(row: torch.Tensor) -> Scores:
    return row.to("cpu", torch.float32, copy=True).numpy()
