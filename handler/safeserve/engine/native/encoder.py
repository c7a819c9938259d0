"""An encoder in the mode native. on_torch/encoder.py has the runner for a GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.layouts import PACKED
from safeserve.core.tolerances import Deviation
from safeserve.engine.cpu import Cpu
from safeserve.engine.encoder import info
from safeserve.engine.encoder.base import TokenizingEncoder
from safeserve.engine.encoder.batch import IDS, POSITIONS, TYPES, lay_out
from safeserve.engine.encoder.long_pass import LongPass, Pause
from safeserve.engine.encoder.pooling import Pooling
from safeserve.engine.encoder.probe import EncoderProbe
from safeserve.engine.encoder.runner import EncoderRunner, Vectors
from safeserve.engine.encoder.scheduler import EncoderScheduler
from safeserve.engine.modes import Eager, Mode, Native
from safeserve.engine.native.answers import EncoderAnswers
from safeserve.engine.native.loading import NativeModel, NativeSetup, cpu_operations
from safeserve.engine.native.on_numpy import Array, NumpyOperations, Texts
from safeserve.engine.tasks.base import Task
from safeserve.engine.tasks.load import load_task
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer
from safeserve.families.family import Family, Floats
from safeserve.families.operations import Tokens
from safeserve.ipc.messages import ModelInfo

_TOKENS_PER_THREAD, _MOST_TOKENS = 256, 1024  # in a forward pass, so that a layer's arrays stay near the cores


class NativeEncoder(TokenizingEncoder):
    """What the tasks know of it."""

    def __init__(
        self, checkpoint: Checkpoint, family: Family, tokenizer: Tokenizer, takes_types: bool, warnings: list[str]
    ) -> None:
        self.config, self.warnings, self.takes_types = checkpoint.config, list(warnings), takes_types
        self.use_tokenizer(tokenizer, checkpoint.sentence)
        self.per_token = family.task != task_names.CLASSIFICATION if family.task else not checkpoint.sentence
        self._skipped_last = None
        self._reads: str | None = None
        if family.task == task_names.CLASSIFICATION:
            self._reads, self._skipped_last = family.classifies, family.skipped_last
        elif checkpoint.sentence and not family.task:
            self.pooling = Pooling(checkpoint.sentence.modules[1:])
            self._reads = {"cls": "first", "lasttoken": "last"}.get("+".join(self.pooling.modes))

    def forward(self, texts: list[Encoding], run: Callable[[Tokens[Array]], Floats]) -> Vectors:
        """One pass, with the texts end to end."""
        count = sum(len(text.ids) for text in texts)
        batch = lay_out([list(map(self.narrowed, texts))], 1, count, self.tokenizer.bounds)
        grid = batch.grid[:, 0]
        types = grid[TYPES] if self.takes_types else np.zeros_like(grid[TYPES])
        wanted = batch.picks if len(batch.picks) < count else None
        tokens = Tokens(grid[IDS], grid[POSITIONS], types, Texts(np.append(batch.starts, count)), wanted)
        output = run(tokens)
        return batch.by_text(self.pooling(output, batch) if self.pooling else output, self.per_token)

    def narrowed(self, text: Encoding) -> Encoding:
        """With only the pick that its answer is read from, if that is a single token."""
        if self._reads == "first":
            return text._replace(picks=text.picked[:1])
        if self._reads == "last":
            counted = (place for place in reversed(text.picked) if text.ids[place] != self._skipped_last)
            return text._replace(picks=[next(counted, 0)])
        return text


@dataclass(frozen=True)
class _CpuRunner:
    task: Task[Any]
    encoder: NativeEncoder
    mode: Mode  # takes the operations and the tokens
    operations: NumpyOperations
    layers: int
    budget: int
    device = Cpu()

    def __call__(self, texts: list[Encoding]) -> Vectors:
        return self._forward(texts, self.operations)

    def begin_long(self, text: Encoding) -> LongPass:
        def work(pause: Pause) -> Vectors:
            operations = self.operations.with_beat(lambda: pause(operations.layer / self.layers))
            return self._forward([text], operations)

        return LongPass(work)

    def _forward(self, texts: list[Encoding], operations: NumpyOperations) -> Vectors:
        return self.encoder.forward(texts, functools.partial(self.mode, operations))


class NativeEncoderModel(NativeModel):
    def __init__(self, setup: NativeSetup, stored: EncoderAnswers, precision: str) -> None:
        self._setup, self._samples, self._precision, self._family = setup, stored.samples, precision, setup.family()
        encoder = NativeEncoder(
            setup.checkpoint, self._family, setup.tokenizer, stored.takes_types, setup.answers.warnings
        )
        encoder.size = stored.size
        self._runner = self._make_runner(load_task(setup.checkpoint, setup.settings, encoder, stored.head), encoder)

    def _make_runner(self, task: Task[Any], encoder: NativeEncoder) -> EncoderRunner:
        setup, family = self._setup, self._family
        operations = cpu_operations(setup, family, self._precision)
        self.set_threads = operations.set_threads
        budget = setup.settings.batch_tokens or min(_MOST_TOKENS, _TOKENS_PER_THREAD * setup.threads)
        mode = (Eager if setup.stands_in else Native)(lambda operations, tokens: operations.run(family, tokens))
        self._on_cpu = _CpuRunner(task, encoder, mode, operations, family.layers, budget)
        return self._on_cpu

    def describe(self) -> ModelInfo:
        return info.describe(self._runner.task, self._setup.checkpoint, self._setup.settings, self._precision, PACKED)

    def prove(self, allowed: Deviation, waiting: bool, thorough: bool) -> Deviation:
        probe = EncoderProbe(self._samples, only_short=waiting and not self._runner.mode.bucketed)
        deviation = probe.check(self._runner, allowed, thorough)
        self._runner.mode.seal()
        self.slowest_step = probe.slowest_step
        return deviation

    def scheduler(self) -> EncoderScheduler:
        return EncoderScheduler(
            self._on_cpu, self._setup.beat, self._setup.settings, begin_long=self._on_cpu.begin_long
        )
