"""An encoder that runs our own network, and the runner that the scheduler calls."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.cache.array_file import Arrays
from safeserve.checkpoint.families import FAMILIES, head_of
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import Failure
from safeserve.core.options import EncoderOptions
from safeserve.encoders.base import TokenizingEncoder
from safeserve.encoders.batch import IDS, POSITIONS, TYPES, Batch, lay_out
from safeserve.encoders.pooling import Pooling
from safeserve.engine import probing
from safeserve.engine.heartbeat import Beat
from safeserve.engine.kernels import panels
from safeserve.engine.native import cpu, weights
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.files import NativeFiles
from safeserve.engine.native.network import Network, Tokens
from safeserve.engine.native.tokenizer import PlainTokenizer
from safeserve.models.tokenizer import Encoding, Tokenizer
from safeserve.tasks.base import Task

_OVERWRITTEN = Failure("its weights were written to, in the cache", "Check the cache's disk.", stale=True, outside=True)


class NativeEncoder(TokenizingEncoder):
    def __init__(self, checkpoint: Checkpoint, answers: Answers, precision: str, files: NativeFiles) -> None:
        self._checkpoint, self._architecture, self._task = checkpoint, answers.architecture, head_of(checkpoint)
        self.config, self.warnings = checkpoint.config, list(answers.warnings)
        self.tokenizer = Tokenizer(PlainTokenizer(answers.tokenizer, answers.about_tokenizer), answers.bounds)
        self.max_tokens = answers.bounds.max_tokens
        self.size, self.per_token = answers.architecture.size, answers.architecture.per_token
        if checkpoint.sentence and not self._task and not self.per_token:
            self.pooling = Pooling(checkpoint.sentence.modules[1:])
        self.kernels = cpu.load_kernels(files.kernels())
        ordinary = self.tokenizer(panels.ORDINARY_TEXTS, EncoderOptions()) if precision == "int8" else []
        texts = [each for each in ordinary if isinstance(each, Encoding)]
        self._weights = files.weights(precision, [each.ids for each in texts], lambda: self._lay_out(precision, texts))
        self._network = self._network_on(cpu.CpuOperations, self._weights.arrays)

    def run(self, texts: list[Encoding], after_layer: Beat) -> list[NDArray[Any]]:
        """One forward pass. Each text gets [1, size] or [picks, size]."""
        batch = lay_out([texts], 1, sum(len(text.ids) for text in texts), self.tokenizer.bounds)
        if self._task == task_names.CLASSIFICATION:
            batch = batch._replace(counts=np.ones_like(batch.counts), picks=batch.starts)
        elif self.pooling and self.pooling.modes == ["cls"]:
            batch = batch._replace(
                counts=np.ones_like(batch.counts), picks=batch.picks[batch.counts.cumsum() - batch.counts]
            )
        self._check_weights()  # Reading a file that was cut short would crash.
        output = self._network(self._tokens(batch), after_layer)
        self._check_weights()
        return batch.by_text(self.pooling(output, batch) if self.pooling else output, self.per_token)

    def _check_weights(self) -> None:
        if not self._weights.unchanged():
            raise probing.Rejected(_OVERWRITTEN)

    def _tokens(self, batch: Batch) -> Tokens:
        grid, count = batch.grid[:, 0], batch.grid.shape[2]
        types = grid[TYPES] if self._architecture.takes_types else np.zeros_like(grid[TYPES])
        wanted = batch.picks if len(batch.picks) < count else None
        return Tokens(grid[IDS], grid[POSITIONS], types, np.append(batch.starts, count), wanted)

    def _network_on(self, operations: type[cpu.CpuOperations], arrays: Arrays) -> Network[NDArray[Any]]:
        layers, heads, epsilon = self._architecture.layers, self._architecture.heads, self._architecture.epsilon
        activation = FAMILIES[self.config["model_type"]].classifier[1]
        return Network(
            operations(self.kernels, arrays, epsilon), layers, heads, "types" in arrays, self._task, activation
        )

    def _lay_out(self, precision: str, texts: list[Encoding]) -> Arrays:
        saved = weights.read(self._checkpoint, self._architecture.layers)
        return cpu.lay_out(saved, precision, self._calibrate(saved, texts) if precision == "int8" else {})

    def _calibrate(self, saved: weights.Weights, texts: list[Encoding]) -> Arrays:
        """What each linear layer is given for ordinary texts, in float32."""
        seen: Arrays = {}

        class Noting(cpu.CpuOperations):
            def linear(self, x: NDArray[Any], layer: str, activation: str | None = None) -> NDArray[Any]:
                seen[layer] = x.copy()
                return super().linear(x, layer, activation)

        batch = lay_out([texts], 1, sum(len(text.ids) for text in texts), self.tokenizer.bounds)
        self._network_on(Noting, cpu.lay_out(saved, "float32"))(self._tokens(batch), lambda: None)
        return seen


class _Cpu:
    """No error can ruin it, and it reserves no memory."""

    def usable(self) -> bool:
        return True

    def release_memory(self) -> None:
        pass


@dataclass(frozen=True)
class NativeRunner:
    task: Task[Any]
    encoder: NativeEncoder
    budget: int
    beat: Beat
    device = _Cpu()
    compiled = True  # It is a fast path, so any error in it ends the engine.

    def __call__(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        return self.encoder.run(texts, self.beat)
