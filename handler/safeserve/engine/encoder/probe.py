"""Proves a way of running an encoder against the stock model, run on one unpadded text at a time."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.errors import RequestError, StartError
from safeserve.core.requests import Options
from safeserve.engine import proof
from safeserve.engine.device import Device
from safeserve.engine.encoder.packing import SINGLE, Arrangement
from safeserve.engine.encoder.runner import Runner
from safeserve.tasks.task import Task
from safeserve.tasks.tokenizing import Tokens

_SHORT = (5, 9, 12, 13, 17, 24, 33)


class Error(NamedTuple):
    vectors: float  # relative distance; 0.045 is a cosine of 0.999
    scores: float


EXACT = Error(0.002, 0.002)  # float32 against float32
ROUNDED = Error(0.045, 0.02)
ANY = Error(math.inf, math.inf)


class Sample(NamedTuple):
    tokens: Tokens
    vector: NDArray[Any]


class Probe:
    """Made while the model is still in float32, because the references come from it."""

    def __init__(self, task: Task, device: Device, lengths: list[int], rounds: int = proof.ROUNDS) -> None:
        self._task = task
        self._rounds = rounds
        self.slowest_step = 0.0
        lengths = sorted({min(length, task.prepare.bounds.max_tokens) for length in (0, *_SHORT, *lengths)})
        self._samples = {
            length: [self._sample(device, length, seed) for seed in range(rounds if length <= 512 else 1)]
            for length in lengths
        }
        self._short = [length for length in lengths if length <= _SHORT[-1]]
        self._scale = np.mean([np.linalg.norm(each[0].vector) for each in self._samples.values()])

    def _sample(self, device: Device, length: int, seed: int) -> Sample:
        prepare = self._task.prepare
        text = proof.text(length + 1, length * proof.ROUNDS + seed)
        [tokens] = prepare([text], Options(max_tokens=max(length, prepare.min_tokens)))
        if isinstance(tokens, RequestError):
            raise StartError(f"The tokenizer does not fit the model: an ordinary text {tokens.message}")
        inputs = {"input_ids": tokens.ids, "attention_mask": [1] * len(tokens.ids), "token_type_ids": tokens.types}
        with torch.no_grad():
            tensors = {name: torch.tensor([row], device=device.target) for name, row in inputs.items() if row}
            vector = self._task.stock_vector(tensors)[0].float().cpu().numpy()
        if not np.isfinite(vector).all():
            raise StartError("The model's output is not finite for an ordinary text. Its weights probably hold NaN.")
        return Sample(tokens, vector)

    def _take(self, lengths: list[int], turn: int) -> list[Sample]:
        groups = (self._samples[length] for length in lengths)
        return [group[(turn + place) % len(group)] for place, group in enumerate(groups)]

    def _mixed(self, tokens: int) -> list[int]:
        """Short texts of different lengths that fill about this many tokens."""
        lengths = itertools.cycle(self._short[1:] or self._short)
        return list(itertools.islice(lengths, max(2, tokens // 16)))

    def typical(self) -> list[Tokens]:
        return [sample.tokens for sample in self._take(self._mixed(256), 0)]

    def _cases(self, runner: Runner, thorough: bool) -> Iterator[tuple[list[int], Arrangement | None]]:
        longest = max(self._samples)
        if runner.packer.bucketed:
            for shape in runner.packer.buckets():
                yield [shape.width] * shape.rows, Arrangement([[row] for row in range(shape.rows)], shape)
        yield self._mixed(256), None  # first, since compilers tune for the first shape that they see
        yield self._short[-2:][:1], None
        yield [0], None
        if longest not in self._short:
            yield [longest], None
        if thorough:
            yield self._short[:3], None
            yield self._mixed(runner.packer.budget), None
            if longest <= 512:
                yield [longest, longest, *self._short], None

    def check(self, runner: Runner, allowed: Error, thorough: bool = False) -> Error:
        """Returns the largest error seen."""
        worst = Error(0.0, 0.0)
        for lengths, arrangement in self._cases(runner, thorough):
            # The large cases are there for their shapes; on CUDA graphs the buckets have had every round.
            for turn in range(self._rounds if arrangement or sum(lengths) <= 512 else 1):
                samples = self._take(lengths, turn)
                tokens = [sample.tokens for sample in samples]
                where = f"{len(tokens)} text{'s' * (len(tokens) > 1)} of up to {max(len(t.ids) for t in tokens)} tokens"
                work = (
                    functools.partial(runner.run, tokens, arrangement)
                    if arrangement
                    else functools.partial(runner, tokens)
                )
                started = time.perf_counter()
                vectors = proof.run_compiled(runner.forward, where, work)
                self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
                error = self._compare(vectors, np.stack([sample.vector for sample in samples]))
                if error.vectors > allowed.vectors or error.scores > allowed.scores:
                    how = f"the output differs from the stock model's by {error.vectors:.2%}"
                    raise proof.wrong_numbers(where, f"{how}, and the scores by {error.scores:.2g}")
                worst = Error(max(worst.vectors, error.vectors), max(worst.scores, error.scores))
        return worst

    def _compare(self, vectors: NDArray[Any], expected: NDArray[Any]) -> Error:
        distance = float(np.linalg.norm(vectors - expected, axis=1).max() / max(self._scale, 1e-6))
        if not self._task.smooth:  # A tree or a vote may jump at the last bit of a right vector.
            return Error(distance, 0.0)
        # With scores this close, the label can differ only on a near-tie.
        got, wanted = self._task.score(vectors).values, self._task.score(expected).values
        return Error(distance, float((np.abs(got - wanted) / np.maximum(np.abs(wanted), 1)).max()))

    def loads(self, runner: Runner) -> list[Callable[[], object]]:
        batch = self.typical()
        loads = [batch[len(batch) // 2 :][:1], batch[: 2 if runner.packer.layout == SINGLE else None]]
        return [functools.partial(runner, load) for load in loads]
