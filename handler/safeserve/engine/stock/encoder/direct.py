"""An encoder that is never compiled: one that its own library runs, or a table of static embeddings."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.errors import Failure
from safeserve.core.jobs import Text
from safeserve.core.modes import Need
from safeserve.core.options import EncoderOptions
from safeserve.engine import probing
from safeserve.engine.device import Device
from safeserve.engine.encoder.base import DirectEncoder
from safeserve.engine.encoder.scheduler import EncoderScheduler
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Eager, Mode
from safeserve.engine.stock import quantize
from safeserve.engine.stock.encoder import load
from safeserve.engine.stock.encoder.library import LibraryEncoder
from safeserve.engine.stock.interface import Setup, StockModel
from safeserve.engine.stock.precision import PrecisionChooser
from safeserve.engine.stock.watch import Watch
from safeserve.engine.tasks.base import Task
from safeserve.engine.tokens.tokenizer import Encoding
from safeserve.ipc.messages import ModelInfo

_PROBE_WORDS = (2, 3, 4, 7, 10, 16, 24, 34, 50)
_SAME = 1e-4  # relative to the length of a vector


@dataclass(frozen=True)
class _Runner:
    task: Task[Any]
    encoder: DirectEncoder
    device: Device
    mode: Mode
    budget: int
    beat: Beat | None = None

    @torch.no_grad()
    def __call__(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        with Watch(self.beat):
            vectors = self.encoder.run(texts)
        if not all(np.isfinite(each).all() for each in vectors):
            raise FloatingPointError("the model's output is not finite")
        return vectors


class DirectModel(StockModel):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        task = load.load_onto_device(setup)
        assert isinstance(task.encoder, DirectEncoder)
        budget = setup.settings.batch_tokens or setup.device.batch_tokens
        self._runner = _Runner(task, task.encoder, setup.device, Eager(task.encoder.model), budget)
        self.network, self.state = task.encoder.model, []
        started = time.perf_counter()
        if isinstance(task.encoder, LibraryEncoder):
            self._probe_sharing(task.encoder)
        self._probe_seconds = time.perf_counter() - started

    def decide(self, chooser: PrecisionChooser) -> ModelInfo:
        encoder, asked = self._runner.encoder, self._setup.settings.precision
        precision = asked if asked in ("bfloat16", "float16") else "float32"
        if asked not in ("auto", precision):
            encoder.warnings.append(f"{asked} is not used, and the model runs in float32, because {encoder.reason}.")
        quantize.to_floats(encoder.model, precision)
        self.info = dataclasses.replace(
            load.describe(self._runner.task, self._setup, precision, encoder.layout),
            layout_reason=encoder.reason,
            obstacle=Failure(f"this model is not compiled: {encoder.reason}", "This needs no action.", Need.NETWORK),
        )
        return self.info

    def follow(self, info: ModelInfo, mode: str) -> None:
        self.info = info
        quantize.to_floats(self._runner.encoder.model, info.precision)

    @property
    def slowest_step(self) -> float:
        return self._probe_seconds

    def prove(self, mode: Mode, thorough: bool = False) -> None:
        """It runs as its own reference does, so there is nothing to compare."""

    def timed_calls(self, mode: Mode) -> list[Callable[[], object]]:
        return []

    def export(self) -> Any:
        raise NotImplementedError(self._runner.encoder.reason)

    def scheduler(self, mode: Mode, beat: Beat) -> EncoderScheduler:
        return EncoderScheduler(dataclasses.replace(self._runner, beat=beat), beat, self._setup.settings)

    def _probe_sharing(self, encoder: LibraryEncoder) -> None:
        """Where padding changes a model's output, as on the left of BERT, one caller's text would change another's."""
        if encoder.routed:  # Each route would need a probe of its own.
            return
        texts: list[Text] = [probing.text(words, seed=words) for words in _PROBE_WORDS]
        if self._runner.task.pairs:
            texts = [("why", str(text)) for text in texts]
        samples = [each for each in encoder.tokenize(texts, EncoderOptions()) if isinstance(each, Encoding)]
        try:
            alone = np.concatenate(self._runner(samples))
            encoder.shared_up_to = max(len(each.ids) for each in samples)
            together = np.concatenate(self._runner(samples))
            same = np.linalg.norm(together - alone, axis=1).max() <= _SAME * np.linalg.norm(alone, axis=1).mean()
        except Exception:  # A model may refuse a batch in any way at all.
            if not self._setup.device.usable():
                raise
            same = False
        if not same:
            encoder.shared_up_to = 0
