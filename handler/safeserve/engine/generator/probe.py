"""Proves a way of stepping a generator against the stock model, which has read each whole sequence without a cache."""

import dataclasses
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from safeserve.core.tolerances import FLOAT32_LOGITS, INTEGERS, NO_DEVIATION, SIXTEEN_BIT_LOGITS, Deviation
from safeserve.engine import probing
from safeserve.engine.generator.kv_cache import BLOCK, MAX_BATCH_SIZE, CacheEntry
from safeserve.engine.generator.logits import Logits, Scores
from safeserve.engine.generator.runner import GeneratorRunner, Part
from safeserve.engine.tasks.base import softmax

_WIDEST_UNBUCKETED = 4096  # tokens
_RESOLUTIONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


class GeneratorSample(NamedTuple):
    source: list[int]
    ids: list[int]
    logits: Scores  # [steps, vocabulary]: after the prompt, and after each of the ids that follow it


class GeneratorProbe:
    def __init__(self, samples: list[GeneratorSample], precision: str) -> None:
        """`precision` is that of the runners to be checked, or of their floats."""
        self.samples, self._precision, self._steps = samples, precision, len(samples[0].logits)
        self.rounding = 0.0  # how far an integer precision has moved the stock model's own logits
        self.slowest_step = 0.0

    def check(self, runner: GeneratorRunner, allowed: Deviation = NO_DEVIATION) -> Deviation:
        """Real sequences: alone, then together, in slots that the others have left. `allowed` is for integers."""
        together, room = [], runner.task.budgets.max_batch_total_tokens
        for sample in reversed(self.samples):
            if (room := room - len(sample.source) - len(sample.ids)) >= 0:
                together.append(sample)
        worst = NO_DEVIATION
        for samples in (self.samples[:1], together):
            where = (
                f"{probing.counted(len(samples), 'sequence')} of up to {max(len(each.ids) for each in samples)} tokens"
            )
            logits, expected = self._follow(runner, samples, where), np.concatenate([each.logits for each in samples])
            if self._precision not in INTEGERS:
                self._compare(logits, expected, where)
            elif not (error := deviation(logits, expected)).within(allowed):
                raise probing.wrong_numbers(where, f"{self._precision} {error}")
            else:
                worst = Deviation(max(worst.vectors, error.vectors), max(worst.scores, error.scores))
        return worst

    def _follow(self, runner: GeneratorRunner, samples: list[GeneratorSample], where: str) -> Scores:
        """The logits of each sample's steps in turn."""
        rows, found = [CacheEntry(sample.ids, sample.source) for sample in samples], []
        try:
            for row in rows:  # Prompts go in as they do in service, a budget at a time. Their ends share the next step.
                while (count := min(row.pending - self._steps - 1, runner.task.budgets.max_batch_prefill_tokens)) > 0:
                    self._timed(functools.partial(runner, [(row, count)]))
            for step in range(self._steps):
                parts = [(row, row.pending - self._steps + step + 1) for row in rows]
                work = functools.partial(self._timed, functools.partial(runner, parts))
                # The first step ends the prefill, which most modes leave to eager.
                found.append(runner.mode.run_compiled(where, work) if step else work())
        finally:
            for row in rows:
                runner.kv_cache.release(row)
        return np.concatenate(np.stack(found, axis=1))

    def check_shapes(self, runner: GeneratorRunner, plain: GeneratorRunner, thorough: bool) -> None:
        """The smallest and largest steps, and each bucket, against a runner that `check` has passed."""
        past = self.past(plain)
        for rows, span in _shapes(runner, thorough):
            where = f"{probing.counted(rows, 'sequence')} with {span:,} tokens in all"
            for turn in range(probing.ROUNDS if runner.mode.bucketed else 1):
                parts = made_up_step(runner, past, rows, span, turn)
                logits = runner.mode.run_compiled(
                    where, functools.partial(self._timed, functools.partial(runner.run, parts))
                )
                if runner is not plain:
                    self._compare(logits, self._timed(functools.partial(plain.run, parts)), where)

    def past(self, runner: GeneratorRunner) -> CacheEntry:
        """A real sequence's blocks, which hold until the next real step. After made-up keys, rounding grows tenfold."""
        sample = self.samples[-1]
        entry = CacheEntry(sample.ids[: 3 * BLOCK], sample.source)
        try:
            runner([(entry, entry.pending)])
            return dataclasses.replace(entry)
        finally:
            runner.kv_cache.release(entry)

    def _timed(self, work: Callable[[], list[Logits]]) -> Scores:
        started = time.perf_counter()
        found = work()
        self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
        return np.stack([each.whole() for each in found])

    def _compare(self, logits: Scores, expected: Scores, where: str) -> None:
        error, offset = _distance(logits, expected)
        allowed = max(SIXTEEN_BIT_LOGITS if self._precision in _RESOLUTIONS else FLOAT32_LOGITS, 3 * self.rounding)
        if (error > allowed + 2 * _RESOLUTIONS.get(self._precision, 2.0**-23) * offset).any():
            raise probing.wrong_numbers(where, f"the logits differ from the reference's by {error.max():.2%}")


def _shapes(runner: GeneratorRunner, thorough: bool) -> Iterator[tuple[int, int]]:
    """Numbers of sequences, and of their tokens in all."""
    budgets, spans = runner.task.budgets, runner.spans()
    longest = budgets.max_total_tokens + (budgets.max_input_tokens if runner.task.seq2seq else 0)
    if runner.mode.bucketed and thorough:  # largest first, so that the smaller graphs fit into its memory
        for span, power in itertools.product(spans[::-1], reversed(range(MAX_BATCH_SIZE.bit_length()))):
            if (longest << power) + 2 > span // 2 or span == spans[0]:
                yield 1 << power, span
        return
    yield from ((5, 192), (1, 64))
    if not runner.mode.bucketed:
        yield 1, min(longest + 2, spans[-1])
    if thorough:
        yield from ((2, 64), (MAX_BATCH_SIZE, min(spans[-1], _WIDEST_UNBUCKETED)))


def made_up_step(runner: GeneratorRunner, past: CacheEntry, rows: int, span: int, seed: int) -> list[Part]:
    """Sequences that fill the span, if they can, by repeating the past's blocks."""
    budgets, rng, parts = runner.task.budgets, random.Random(seed), []
    share = max(2, (span - 2) // rows)
    source = min(budgets.max_input_tokens, max(share // 2, share - budgets.max_total_tokens)) if past.source else 0
    length = min(share - source, budgets.max_total_tokens)
    repeated = itertools.chain(past.blocks, itertools.cycle(past.blocks[-2:]))
    *shared, last = itertools.islice(repeated, (length - 1) // BLOCK + 1)
    blocks = runner.kv_cache.size // BLOCK
    for row in range(1, rows + 1):
        entry = CacheEntry([rng.choice(past.ids)] * length, [0] * source, cached=length - 1)
        entry.blocks = [*shared, blocks - row]  # Each writes to a copy of the last.
        entry.source_blocks = past.source_blocks[:1] * (source // BLOCK + 1)
        parts.append((entry, 1))
    runner.kv_cache.copy_block(last, blocks - rows, rows)
    return parts


def deviation(logits: Scores, expected: Scores) -> Deviation:
    """How far the logits have moved, and a token's probability."""
    return Deviation(
        float(_distance(logits, expected)[0].max()), float(np.abs(softmax(logits) - softmax(expected)).max())
    )


def _distance(logits: Scores, expected: Scores) -> tuple[Scores, Scores]:
    """Each row's error and mean, over its spread. A constant added to a row only coarsens its rounding."""
    logits, expected = np.nan_to_num(logits, neginf=0), np.nan_to_num(expected, neginf=0)
    spread = np.maximum(expected.std(axis=1), 1e-6)
    return (logits - expected).std(axis=1) / spread, np.abs(expected.mean(axis=1)) / spread
