"""The hot path: some tokens of each sequence in, each sequence's next logits out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from safeserve.diagnostics import catalogue
from safeserve.engine.decoder.kv_cache import CacheEntry, KVCache
from safeserve.engine.decoder.logits import Logits, summarize
from safeserve.engine.decoder.prompts import GenerationTask
from safeserve.engine.device import Device
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Mode

Part = tuple[CacheEntry, int]  # a sequence, and how many more of its tokens to run
_SMALLEST_SPAN, _LARGEST_SPAN = 256, 32_768


def default_prefill_tokens(device: Device) -> int:
    """A prefill step holds up every running sequence, so it is smaller than an encoder's."""
    return device.batch_tokens // 4


def padded_rows(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True, kw_only=True)
class Runner(ABC):
    task: GenerationTask
    device: Device
    kv_cache: KVCache
    mode: Mode
    beat: Beat | None = None

    def __call__(self, parts: list[Part]) -> list[Logits]:
        """If this raises, the same parts can be run again."""
        for entry, count in parts:
            self.kv_cache.make_room(entry, count)
        logits = self.run(parts)
        for entry, count in parts:
            self.kv_cache.advance(entry, count)
        return logits

    @torch.no_grad()
    def run(self, parts: list[Part]) -> list[Logits]:
        return summarize(self.forward(parts)[:, : self.task.vocabulary], self.device)

    @abstractmethod
    def forward(self, parts: list[Part]) -> torch.Tensor:
        """Writes the parts' keys and values into their blocks, and gives the logits after each part's last token."""

    def survives(self, error: Exception) -> bool:
        """A fast mode gets no second chance: eager will show whether the fault was the mode's or the text's."""
        return self.device.usable() and (not self.mode.compiled or catalogue.is_out_of_memory(error))

    def spans(self) -> list[int]:
        """A CUDA graph attends over one of these numbers of slots. A larger step runs without one."""
        most = min(_LARGEST_SPAN, max(_SMALLEST_SPAN, padded_rows(self.task.budgets.max_batch_total_tokens)))
        return [1 << power for power in range(_SMALLEST_SPAN.bit_length() - 1, most.bit_length())]

    def padded_span(self, slots: int) -> int:
        return next((each for each in self.spans() if each >= slots), slots)
