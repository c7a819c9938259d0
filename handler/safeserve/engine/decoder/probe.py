"""Proves a way of stepping a generator against the stock model, which reads each whole sequence without a cache."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.errors import FatalError, RequestError
from safeserve.core.options import SamplingParams
from safeserve.core.tolerances import FLOAT32, SIXTEEN_BIT_LOGITS, Deviation
from safeserve.engine import probing
from safeserve.engine.decoder.kv_cache import IDS, OWNERS, POSITIONS, SLOTS, SOURCE
from safeserve.engine.decoder.prompts import GenerationTask
from safeserve.engine.decoder.runner import MAX_BATCH_SIZE, CacheEntry, Runner
from safeserve.engine.device import Device


class Sample(NamedTuple):
    source: list[int]
    ids: list[int]
    logits: torch.Tensor  # [steps, vocabulary]: after the prompt, and after each of the ids that follow it


class Probe:
    def __init__(self, task: GenerationTask, device: Device, lengths: list[int]) -> None:
        self._task, self._device = task, device
        self.rounding = 0.0  # how far an integer precision has moved the logits
        self._steps = min(probing.ROUNDS + 1, task.budgets.max_total_tokens)
        self._samples = [self._sample(length) for length in lengths]
        self.slowest_step = 0.0

    def _sample(self, length: int) -> Sample:
        task = self._task
        try:
            prompt = task.prepare(
                probing.text(length + self._steps, length), SamplingParams({"max_new_tokens": 1, "num_beams": 1})
            )
        except RequestError as error:
            raise FatalError(f"The tokenizer does not fit the model: an ordinary text {error.message}") from None
        words = itertools.cycle(token % task.vocabulary for token in prompt.source or prompt.ids)
        total = min(length + self._steps - 1, task.budgets.max_total_tokens)
        ids = [*(prompt.ids if task.seq2seq else []), *itertools.islice(words, total)][:total]
        logits = self._logits(prompt.source, ids)
        if not logits.max(dim=1).values.isfinite().all():
            raise FatalError("The model's output is not finite for an ordinary text. Its weights probably hold NaN.")
        return Sample(prompt.source, ids, logits)

    @torch.no_grad()
    def _logits(self, source: list[int], ids: list[int]) -> torch.Tensor:
        inputs = {"input_ids": source, "decoder_input_ids": ids} if self._task.seq2seq else {"input_ids": ids}
        tensors = {name: torch.tensor([row], device=self._device.target) for name, row in inputs.items()}
        logits = self._task.model(**tensors, return_dict=True).logits[0, -self._steps :, : self._task.vocabulary]
        return logits.to("cpu", torch.float32, copy=True)

    def measure(self) -> Deviation:
        """How far the model, as it now is, has moved from the references: its logits, and a token's probability."""
        logits = torch.cat([self._logits(sample.source, sample.ids) for sample in self._samples])
        expected = torch.cat([sample.logits for sample in self._samples])
        if not logits.max(dim=1).values.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        return Deviation(
            float(_distance(logits, expected)[0].max()), float((logits.softmax(1) - expected.softmax(1)).abs().max())
        )

    def calibrate(self, text: str) -> None:
        prompt = self._task.prepare(text, SamplingParams({"max_new_tokens": 1, "num_beams": 1}))
        ids = [*prompt.ids, *(token % self._task.vocabulary for token in prompt.source)]
        self._logits(prompt.source, ids[: self._task.budgets.max_total_tokens])

    def timed_call(self) -> Callable[[], object]:
        return functools.partial(self._logits, *self._samples[0][:2])

    def check(self, runner: Runner) -> None:
        """Real sequences: alone, then together, in slots that the others have left."""
        together, room = [], self._task.budgets.max_batch_total_tokens
        for sample in reversed(self._samples):
            if (room := room - len(sample.source) - len(sample.ids)) >= 0:
                together.append(sample)
        self._follow(runner, self._samples[:1])
        self._follow(runner, together)

    def _follow(self, runner: Runner, samples: list[Sample]) -> None:
        rows = [CacheEntry(sample.ids, sample.source) for sample in samples]
        where = f"{probing.counted(len(rows), 'sequence')} of up to {max(len(row.ids) for row in rows)} tokens"
        try:
            for row in rows:  # Prompts go in as they do in service, a budget at a time. Their ends share the next step.
                while (count := min(row.pending - self._steps - 1, self._task.budgets.max_batch_prefill_tokens)) > 0:
                    self._timed(functools.partial(runner, [(row, count)]))
            for step in range(self._steps):
                parts = [(row, row.pending - self._steps + step + 1) for row in rows]
                work = functools.partial(self._timed, functools.partial(runner, parts))
                # The first step ends the prefill, which most modes leave to eager.
                logits = probing.run_compiled(runner.mode, where, work) if step else work()
                self._compare(logits, torch.stack([sample.logits[step] for sample in samples]), where)
        finally:
            for row in rows:
                runner.kv_cache.release(row.owner)

    def check_shapes(self, runner: Runner, eager: Runner, thorough: bool) -> None:
        """The smallest and largest steps, and each bucket, at the model's last position, against eager."""
        for rows, span in self._shapes(runner, thorough):
            where = f"{probing.counted(rows, 'sequence')} in a cache of {span:,} tokens"
            for turn in range(probing.ROUNDS if runner.mode.bucketed else 1):
                step = (*self.made_up_step(runner, rows, span, turn), span)
                work = functools.partial(self._timed, functools.partial(runner.decode, *step))
                logits = probing.run_compiled(runner.mode, where, work)
                if runner is not eager:
                    self._compare(logits, eager.decode(*step), where)

    def _shapes(self, runner: Runner, thorough: bool) -> Iterator[tuple[int, int]]:
        if runner.mode.bucketed and thorough:
            counts = [1 << power for power in range(MAX_BATCH_SIZE.bit_length())]
            yield from ((min(rows, span - 2), span) for rows in counts for span in runner.spans())
        else:
            yield from ((5, min(192, runner.kv_cache.size)), (1, 64), (1, runner.kv_cache.size))
            if thorough:
                yield from ((2, 64), (min(MAX_BATCH_SIZE, runner.kv_cache.size - 2), runner.kv_cache.size))

    def made_up_step(self, runner: Runner, rows: int, span: int, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """A step over whatever the KV cache happens to hold."""
        rng, last = np.random.default_rng(seed), self._task.budgets.max_total_tokens - 1
        table = runner.kv_cache.table.copy()
        table[OWNERS, 2:span] = np.arange(span - 2) % rows + 1
        table[POSITIONS, 2:span] = rng.integers(0, last + 1, span - 2)
        if self._task.seq2seq:
            table[POSITIONS, 2 : span // 2] = SOURCE
        grid = np.empty((4, rows), dtype=np.int64)
        grid[IDS], grid[SLOTS] = rng.choice(self._samples[-1].ids, rows), np.arange(span - rows, span)
        grid[POSITIONS], grid[OWNERS] = last, table[OWNERS, grid[SLOTS]]
        table[POSITIONS, grid[SLOTS]] = last
        return grid, table

    def timed_calls(self, runner: Runner) -> list[Callable[[], object]]:
        shapes = ((1, 64), (8, min(512, runner.kv_cache.size)))
        return [functools.partial(runner.decode, *self.made_up_step(runner, *shape, 0), shape[1]) for shape in shapes]

    def _timed(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        started = time.perf_counter()
        logits = work()
        self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
        return logits

    def _compare(self, logits: torch.Tensor, expected: torch.Tensor, where: str) -> None:
        (error, offset), dtype = _distance(logits, expected), self._task.model.dtype
        allowed = max(FLOAT32.vectors if dtype == torch.float32 else SIXTEEN_BIT_LOGITS, 3 * self.rounding)
        if (error > allowed + 2 * torch.finfo(dtype).eps * offset).any():
            raise probing.wrong_numbers(where, f"the logits differ from the stock model's by {error.max():.2%}")


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's error and mean, over its spread. A constant added to a row only coarsens its rounding."""
    logits, expected = logits.nan_to_num(neginf=0), expected.nan_to_num(neginf=0)
    spread = expected.std(dim=1).clamp(min=1e-6)
    return (logits - expected).std(dim=1) / spread, expected.mean(1).abs() / spread
