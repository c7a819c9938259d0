"""Proves a way of running an encoder against the stock model, run on one unpadded text at a time."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Text
from safeserve.core.layouts import SINGLE
from safeserve.core.options import EncoderOptions
from safeserve.core.tolerances import NO_DEVIATION, Deviation
from safeserve.encoders.network import NetworkEncoder
from safeserve.engine import probing
from safeserve.engine.encoder.packing import Arrangement
from safeserve.engine.encoder.runner import Runner
from safeserve.engine.encoder.samples import SHORT, Sample, compare, described, usual_length
from safeserve.models.tokenizer import Encoding
from safeserve.tasks.base import Task

_WIDEST = 8192  # Of a vector for each token that is larger, as a vocabulary is, only two are kept.


class Probe:
    """Made while the model is still in float32, because the references come from it."""

    def __init__(self, runner: Runner, lengths: list[int], rounds: int = probing.ROUNDS) -> None:
        self._rounds = rounds
        self.slowest_step = 0.0
        lengths = sorted({min(length, runner.packer.max_tokens) for length in (0, *SHORT, *lengths)})
        self._samples = {
            length: [take_sample(runner.task, length, seed) for seed in range(rounds if length <= 512 else 1)]
            for length in lengths
        }
        self._short = [length for length in lengths if length <= SHORT[-1]]
        self._scale = usual_length(each[0] for each in self._samples.values())

    def _take(self, lengths: list[int], turn: int) -> list[Sample]:
        groups = (self._samples[length] for length in lengths)
        return [group[(turn + place) % len(group)] for place, group in enumerate(groups)]

    def _mixed(self, tokens: int) -> list[int]:
        """Short texts of different lengths that fill about this many tokens."""
        lengths = itertools.cycle(self._short[1:] or self._short)
        return list(itertools.islice(lengths, max(2, tokens // 16)))

    def typical(self) -> list[Encoding]:
        return [sample.tokens for sample in self._take(self._mixed(256), 0)]

    def _cases(self, runner: Runner, thorough: bool) -> Iterator[tuple[list[int], Arrangement | None]]:
        longest = max(self._samples)
        yield self._mixed(256), None  # first, since compilers tune for the first shape that they see
        if runner.packer.bucketed:  # largest first, so that the smaller graphs fit into its memory
            for shape in sorted(runner.packer.buckets(), key=math.prod, reverse=True):
                yield [shape.width] * shape.rows, Arrangement([[row] for row in range(shape.rows)], shape)
        yield self._short[-2:][:1], None
        yield [0], None
        if longest not in self._short:
            yield [longest], None
        if thorough:
            yield self._short[:3], None
            yield self._mixed(runner.packer.budget), None
            if longest <= 512:
                yield [longest, longest, *self._short], None

    def check(self, runner: Runner, allowed: Deviation | None, thorough: bool = False) -> Deviation:
        """Returns the largest error seen. With `allowed` None, it only measures."""
        worst = NO_DEVIATION
        for lengths, arrangement in self._cases(runner, thorough):
            # The large cases are there for their shapes; on CUDA graphs the buckets have had every round.
            for turn in range(self._rounds if arrangement or sum(lengths) <= 512 else 1):
                samples = self._take(lengths, turn)
                tokens = [sample.tokens for sample in samples]
                work = (
                    functools.partial(runner.run, tokens, arrangement)
                    if arrangement
                    else functools.partial(runner, tokens)
                )
                started = time.perf_counter()
                vectors = probing.run_compiled(runner.mode, described(samples), work)
                self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
                error = compare(runner.task, vectors, samples, self._scale, allowed)
                worst = Deviation(max(worst.vectors, error.vectors), max(worst.scores, error.scores))
        return worst

    def timed_calls(self, runner: Runner) -> list[Callable[[], object]]:
        texts = self.typical()
        batch = texts[:2] if runner.packer.layout == SINGLE else texts
        return [functools.partial(runner, [texts[len(texts) // 2]]), functools.partial(runner, batch)]


def take_sample(task: Task[Any], length: int, seed: int) -> Sample:
    """Of a made-up text with this many tokens."""
    assert isinstance(task.encoder, NetworkEncoder)
    text, limit = (
        probing.text(length + 1, length * probing.ROUNDS + seed),
        max(length, task.encoder.tokenizer.min_tokens),
    )
    paired = task.pairs and length % 2 and length > SHORT[0]  # so that the second token type is proven too
    given: Text = (probing.text(2, seed), text) if paired else text
    [tokens] = task.encoder.tokenizer([given], EncoderOptions(max_tokens=limit))
    if isinstance(tokens, RequestError):
        raise FatalError(f"The tokenizer does not fit the model: an ordinary text {tokens.message}")
    return stock_sample(task.encoder, given, tokens)


def stock_sample(encoder: NetworkEncoder, text: Text, tokens: Encoding) -> Sample:
    types = (tokens.types or [0] * len(tokens.ids)) if encoder.takes_types else None
    inputs = {"input_ids": tokens.ids, "attention_mask": [1] * len(tokens.ids), "token_type_ids": types}
    device = next(encoder.model.parameters()).device
    with torch.no_grad():
        vectors = encoder.stock_vectors(
            {name: torch.tensor([row], device=device) for name, row in inputs.items() if row}
        )
    if encoder.per_token and vectors.shape[1] > _WIDEST:
        picks = sorted({len(vectors) // 2, len(vectors) - 1})
        tokens, vectors = tokens._replace(picks=picks), vectors[picks]
    if not np.isfinite(vectors).all():
        raise FatalError("The model's output is not finite for an ordinary text. Its weights probably hold NaN.")
    return Sample(text, tokens, vectors)
