"""Proves a way of running an encoder against the stock model's answers for one unpadded text at a time."""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core.jobs import Text
from safeserve.core.tolerances import NO_DEVIATION, Deviation
from safeserve.engine import probing
from safeserve.engine.encoder.packing import Arrangement
from safeserve.engine.encoder.runner import EncoderRunner, PackingRunner, Vectors
from safeserve.engine.tasks.base import Task
from safeserve.engine.tokens.tokenizer import Encoding

SHORT = (5, 9, 12, 13, 17, 24, 33)  # tokens
LONGEST_PROBED = 512  # Probing a long-context model's longest text would take minutes.
_TYPICAL = 256  # tokens in a step


class EncoderSample(NamedTuple):
    text: Text
    tokens: Encoding
    vectors: NDArray[np.float32]  # the stock model's


class EncoderProbe:
    def __init__(self, samples: list[EncoderSample], only_short: bool = False) -> None:
        """There is a round for each sample of one length."""
        self._samples: dict[int, list[EncoderSample]] = {}
        for sample in sorted(samples, key=lambda each: len(each.tokens.ids)):
            if len(sample.tokens.ids) <= SHORT[-1] or not only_short:
                self._samples.setdefault(len(sample.tokens.ids), []).append(sample)
        self._short = [length for length in self._samples if length <= SHORT[-1]]
        self._rounds = min(map(len, self._samples.values()))
        lengths = [np.linalg.norm(group[0].vectors, axis=1).mean() for group in self._samples.values()]
        self._scale = max(float(np.mean(lengths)), 1e-6)  # Distances are relative to the usual length of a vector.
        self.slowest_step = 0.0

    def typical(self) -> list[Encoding]:
        return [sample.tokens for sample in self._take(self._mixed(_TYPICAL), 0)]

    def check(self, runner: EncoderRunner, allowed: Deviation | None, thorough: bool = False) -> Deviation:
        """Returns the largest error seen, and raises Rejected beyond `allowed`."""
        worst = NO_DEVIATION
        for lengths, arrangement in self._cases(runner, thorough):
            # The large cases are there for their shapes; on CUDA graphs the buckets have had every round.
            for turn in range(self._rounds if arrangement or sum(lengths) <= LONGEST_PROBED else 1):
                samples = self._take(lengths, turn)
                work = functools.partial(_run, runner, [sample.tokens for sample in samples], arrangement)
                where = f"{probing.counted(len(samples), 'text')} of up to {max(lengths)} tokens"
                started = time.perf_counter()
                vectors = runner.mode.run_compiled(where, work)
                self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
                error = self._deviation(runner.task, vectors, samples)
                if allowed and not error.within(allowed):
                    how = f"the output differs from the reference's by {error.vectors:.2%}"
                    raise probing.wrong_numbers(where, f"{how}, and the scores by {error.scores:.2g}")
                worst = Deviation(max(worst.vectors, error.vectors), max(worst.scores, error.scores))
        return worst

    def _cases(self, runner: EncoderRunner, thorough: bool) -> Iterator[tuple[list[int], Arrangement | None]]:
        longest = max(self._samples)
        yield self._mixed(_TYPICAL), None  # first, since compilers tune for the first shape that they see
        if isinstance(runner, PackingRunner) and runner.packer.bucketed:
            # Largest first, so that the smaller graphs fit into its memory.
            for shape in sorted(runner.packer.buckets(), key=math.prod, reverse=True):
                yield [shape.width] * shape.rows, Arrangement([[row] for row in range(shape.rows)], shape)
        yield self._short[-2:][:1], None
        yield self._short[:1], None
        if longest not in self._short:
            yield [longest], None
        if thorough:
            yield self._short[:3], None
            yield self._mixed(runner.budget), None
            yield [longest, longest, *self._short], None

    def _mixed(self, tokens: int) -> list[int]:
        """Short texts of different lengths that fill about this many tokens."""
        lengths = itertools.cycle(self._short[1:] or self._short)
        return list(itertools.islice(lengths, max(2, tokens // 16)))

    def _take(self, lengths: list[int], turn: int) -> list[EncoderSample]:
        groups = (self._samples[length] for length in lengths)
        return [group[(turn + place) % len(group)] for place, group in enumerate(groups)]

    def _deviation(self, task: Task[Any], found: Vectors, samples: list[EncoderSample]) -> Deviation:
        """With scores close, a label can differ only on a near-tie."""
        distance = scores = 0.0
        for vectors, (*_, expected) in zip(found, samples, strict=True):
            if vectors.shape != expected.shape:
                raise ValueError(f"the output has the shape {vectors.shape}, and the reference's {expected.shape}")
            distance = max(distance, float(np.linalg.norm(vectors - expected, axis=1).max()) / self._scale)
            got, wanted = task.probabilities(vectors), task.probabilities(expected)
            if got is not None and wanted is not None:
                scores = max(scores, float((np.abs(got - wanted) / np.maximum(np.abs(wanted), 1)).max()))
        return Deviation(distance, scores)


def _run(runner: EncoderRunner, texts: list[Encoding], arrangement: Arrangement | None) -> Vectors:
    return runner.run(texts, arrangement) if arrangement and isinstance(runner, PackingRunner) else runner(texts)
