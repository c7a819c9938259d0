"""The hot path: some tokens of each sequence in, each sequence's next logits out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from safeserve.diagnostics import catalogue
from safeserve.engine.cpu import Cpu
from safeserve.engine.generator.kv_cache import CacheEntry, KVCache
from safeserve.engine.generator.logits import Ids, Logits
from safeserve.engine.generator.prompts import GenerationTask
from safeserve.engine.modes import Mode

Part = tuple[CacheEntry, int]  # a sequence, and how many more of its tokens to run
_SMALLEST_SPAN = 256


def default_prefill_tokens(device: Cpu) -> int:
    """A prefill step holds up every running sequence, so it is smaller than an encoder's."""
    return device.batch_tokens // 4


def padded_rows(count: int) -> int:
    return 1 << (count - 1).bit_length()


def new_tokens(parts: list[Part]) -> tuple[Ids, Ids, Ids | None]:
    """Their ids and positions, and each sequence's last one unless those are all."""
    ids = np.array([token for entry, count in parts for token in entry.ids[entry.cached : entry.cached + count]])
    positions = np.array([at for entry, count in parts for at in range(entry.cached, entry.cached + count)])
    return ids, positions, np.cumsum([count for _, count in parts]) - 1 if len(ids) > len(parts) else None


@dataclass(frozen=True, kw_only=True)
class GeneratorRunner(ABC):
    task: GenerationTask
    device: Cpu
    kv_cache: KVCache
    mode: Mode
    window: int | None = None  # It cannot run a sequence that is longer.
    largest_span: float = 32_768  # of a CUDA graph, since under a mask each sequence's cost grows with it

    def __call__(self, parts: list[Part]) -> list[Logits]:
        """If this raises, the same parts can be run again."""
        for entry, count in parts:
            self.kv_cache.make_room(entry, count)
        logits = self.run(parts)
        for entry, count in parts:
            self.kv_cache.advance(entry, count)
        return logits

    @abstractmethod
    def run(self, parts: list[Part]) -> list[Logits]:
        """Writes the parts' keys and values into their blocks, and gives the logits after each part's last token."""

    def survives(self, error: Exception) -> bool:
        """A fast mode gets no second chance: eager will show whether the fault was the mode's or the text's."""
        return self.device.usable() and (not self.mode.compiled or catalogue.is_out_of_memory(error))

    def spans(self) -> list[int]:
        """A CUDA graph attends over one of these numbers of slots. A larger step runs without one."""
        most = int(min(self.largest_span, max(_SMALLEST_SPAN, padded_rows(self.task.budgets.max_batch_total_tokens))))
        return [1 << power for power in range(_SMALLEST_SPAN.bit_length() - 1, most.bit_length())]

    def padded_span(self, slots: int) -> int:
        return next((each for each in self.spans() if each >= slots), slots)
