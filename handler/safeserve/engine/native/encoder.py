"""An encoder in the mode native. on_torch/encoder.py has the runner for a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeserve.core import task_names
from safeserve.core.layouts import PACKED
from safeserve.core.tolerances import Deviation
from safeserve.engine.cpu import Cpu
from safeserve.engine.encoder import info
from safeserve.engine.encoder.base import TokenizingEncoder
from safeserve.engine.encoder.batch import IDS, POSITIONS, TYPES, lay_out
from safeserve.engine.encoder.pooling import Pooling
from safeserve.engine.encoder.probe import EncoderProbe
from safeserve.engine.encoder.runner import EncoderRunner, Vectors
from safeserve.engine.encoder.scheduler import EncoderScheduler
from safeserve.engine.modes import Mode, Native
from safeserve.engine.native.answers import EncoderAnswers
from safeserve.engine.native.loading import NativeModel, NativeSetup, cpu_operations
from safeserve.engine.native.on_numpy import Texts
from safeserve.engine.tasks.base import Task
from safeserve.engine.tasks.load import load_task
from safeserve.engine.tokens.tokenizer import Encoding
from safeserve.families import head_of
from safeserve.families.operations import Tokens
from safeserve.ipc.messages import ModelInfo

_TOKENS_PER_THREAD, _MOST_TOKENS = 256, 1024  # in a forward pass, so that a layer's arrays stay near the cores


class NativeEncoder(TokenizingEncoder):
    """What the tasks know of it."""

    def __init__(self, setup: NativeSetup, stored: EncoderAnswers) -> None:
        checkpoint, self.head = setup.checkpoint, head_of(setup.checkpoint)
        self.config, self.warnings = checkpoint.config, list(setup.answers.warnings)
        self.tokenizer, self.max_tokens = setup.tokenizer, setup.tokenizer.bounds.max_tokens
        self.size, self.per_token, self.takes_types = stored.size, stored.per_token, stored.takes_types
        if checkpoint.sentence and not self.head and not self.per_token:
            self.pooling = Pooling(checkpoint.sentence.modules[1:])


@dataclass(frozen=True)
class _CpuRunner:
    task: Task[Any]
    encoder: NativeEncoder
    mode: Mode
    budget: int
    device = Cpu()

    def __call__(self, texts: list[Encoding]) -> Vectors:
        """One forward pass, with the texts end to end."""
        encoder, count = self.encoder, sum(len(text.ids) for text in texts)
        batch = lay_out([texts], 1, count, encoder.tokenizer.bounds)
        if encoder.head == task_names.CLASSIFICATION:
            batch = batch._replace(counts=np.ones_like(batch.counts), picks=batch.starts)
        elif encoder.pooling and encoder.pooling.modes == ["cls"]:
            firsts = batch.picks[batch.counts.cumsum() - batch.counts]
            batch = batch._replace(counts=np.ones_like(batch.counts), picks=firsts)
        grid = batch.grid[:, 0]
        types = grid[TYPES] if encoder.takes_types else np.zeros_like(grid[TYPES])
        wanted = batch.picks if len(batch.picks) < count else None
        output = self.mode(Tokens(grid[IDS], grid[POSITIONS], types, Texts(np.append(batch.starts, count)), wanted))
        return batch.by_text(encoder.pooling(output, batch) if encoder.pooling else output, encoder.per_token)


class NativeEncoderModel(NativeModel):
    def __init__(self, setup: NativeSetup, stored: EncoderAnswers, precision: str) -> None:
        self._setup, self._samples, self._precision = setup, stored.samples, precision
        encoder = NativeEncoder(setup, stored)
        self._runner = self._make_runner(load_task(setup.checkpoint, setup.settings, encoder, stored.head), encoder)

    def _make_runner(self, task: Task[Any], encoder: NativeEncoder) -> EncoderRunner:
        setup, family = self._setup, self._setup.family()
        operations = cpu_operations(setup, family, self._precision)
        self.set_threads = operations.set_threads
        budget = setup.settings.batch_tokens or min(_MOST_TOKENS, _TOKENS_PER_THREAD * setup.threads)
        return _CpuRunner(task, encoder, Native(functools.partial(operations.run, family)), budget)

    def describe(self) -> ModelInfo:
        return info.describe(self._runner.task, self._setup.checkpoint, self._setup.settings, self._precision, PACKED)

    def prove(self, allowed: Deviation, waiting: bool, thorough: bool) -> Deviation:
        probe = EncoderProbe(self._samples, only_short=waiting and not self._runner.mode.bucketed)
        deviation = probe.check(self._runner, allowed, thorough)
        self._runner.mode.seal()
        self.slowest_step = probe.slowest_step
        return deviation

    def scheduler(self) -> EncoderScheduler:
        return EncoderScheduler(self._runner, self._setup.beat, self._setup.settings)
