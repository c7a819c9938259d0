"""Proves a way of running the model: it runs, it matches the stock model, and it is faster."""

import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.errors import RequestError, StartError
from safeserve.core.protocol import Failure
from safeserve.core.requests import Options
from safeserve.diagnostics import catalogue
from safeserve.engine.device import Device
from safeserve.engine.modes import Mode
from safeserve.engine.packing import SINGLE, Arrangement
from safeserve.engine.runner import Runner
from safeserve.tasks.task import Task
from safeserve.tasks.tokenizing import Tokens

_WORDS = (
    "how do I find the new policy for my card when a payment is late and why was this report not sent to our team "
    "great terrible film service slow happy refund open document 42 please thanks yesterday ? , . café 東京"
)
_ROUNDS = 3  # inductor records a CUDA graph on a shape's second call, and replays it from the third
_SHORT = (5, 9, 12, 13, 17, 24, 33)


class Error(NamedTuple):
    vectors: float  # relative distance; 0.045 is a cosine of 0.999
    scores: float


EXACT = Error(0.002, 0.002)  # float32 against float32
ROUNDED = Error(0.045, 0.02)
ANY = Error(math.inf, math.inf)


class Rejected(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


class Sample(NamedTuple):
    tokens: Tokens
    vector: NDArray[Any]


class Probe:
    """Made while the model is still in float32, because the references come from it."""

    def __init__(self, task: Task, device: Device, lengths: list[int], rounds: int = _ROUNDS) -> None:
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
        text = " ".join(random.Random(length * _ROUNDS + seed).choices(_WORDS.split(), k=length + 1))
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
                runs, started = getattr(runner.forward, "runs", None), time.perf_counter()
                vectors = runner.run(tokens, arrangement) if arrangement else runner(tokens)
                self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
                if isinstance(runner.forward, Mode) and runner.forward.runs == runs:
                    remedy = "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or name a backend that compiles."
                    raise Rejected(Failure(f"compiling did nothing: no compiled code ran for {where}", remedy))
                error = self._compare(vectors, np.stack([sample.vector for sample in samples]))
                if error.vectors > allowed.vectors or error.scores > allowed.scores:
                    cause = (
                        f"wrong numbers for {where}: the output differs from the stock model's by "
                        f"{error.vectors:.2%}, and the scores by {error.scores:.2g}"
                    )
                    raise Rejected(Failure(cause, catalogue.LEAVE_OUT, lasting=True))
                worst = Error(max(worst.vectors, error.vectors), max(worst.scores, error.scores))
        return worst

    def _compare(self, vectors: NDArray[Any], expected: NDArray[Any]) -> Error:
        distance = float(np.linalg.norm(vectors - expected, axis=1).max() / max(self._scale, 1e-6))
        if not self._task.smooth:  # A tree or a vote may jump at the last bit of a right vector.
            return Error(distance, 0.0)
        # With scores this close, the label can differ only on a near-tie.
        got, wanted = self._task.score(vectors).values, self._task.score(expected).values
        return Error(distance, float((np.abs(got - wanted) / np.maximum(np.abs(wanted), 1)).max()))

    def seconds(self, *runners: Runner) -> list[list[float]]:
        """Each runner's time for a lone text and for a batch. They take turns, and the best run of each counts."""
        batch = self.typical()
        loads = [batch[len(batch) // 2 :][:1], batch[: 2 if runners[0].packer.layout == SINGLE else None]]
        best = [[math.inf] * len(loads) for _ in runners]
        started = time.perf_counter()
        for turn in range(15):
            if turn >= _ROUNDS and time.perf_counter() - started > 3:
                break
            for column, load in enumerate(loads):
                for times, runner in zip(best, runners, strict=True):
                    times[column] = min(times[column], _time(functools.partial(runner, load)))
        return best


def speedup(before: list[float], after: list[float]) -> float:
    return round(math.prod(old / new for old, new in zip(before, after, strict=True)) ** (1 / len(before)), 2)


def _time(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
