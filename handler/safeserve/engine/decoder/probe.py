"""Proves a way of stepping a generator against the stock model, which reads each whole sequence without a cache."""

import dataclasses
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from safeserve.core.errors import FatalError, RequestError
from safeserve.core.options import SamplingParams
from safeserve.core.tolerances import FLOAT32_LOGITS, SIXTEEN_BIT_LOGITS, Deviation
from safeserve.engine import probing
from safeserve.engine.decoder.kv_cache import BLOCK, MAX_BATCH_SIZE, CacheEntry
from safeserve.engine.decoder.logits import Logits
from safeserve.engine.decoder.prompts import GenerationTask
from safeserve.engine.decoder.runner import Part, Runner
from safeserve.engine.device import Device

_WIDEST_UNBUCKETED = 4096  # tokens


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

    def calls_without_cache(self) -> list[Callable[[], object]]:
        """Like `timed_calls`, for a model whose sequences take turns in generate(). It leaves their pasts out."""
        one = functools.partial(self._logits, [], self._samples[0].ids[:1])
        return [one, lambda: [one() for _ in range(8)]]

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
                runner.kv_cache.release(row)

    def check_shapes(self, runner: Runner, plain: Runner, thorough: bool) -> None:
        """The smallest and largest steps, and each bucket, against a runner that `check` has passed."""
        past = self.past(plain)
        for rows, span in self._shapes(runner, thorough):
            where = f"{probing.counted(rows, 'sequence')} with {span:,} tokens in all"
            for turn in range(probing.ROUNDS if runner.mode.bucketed else 1):
                parts = self.made_up_step(runner, past, rows, span, turn)
                work = functools.partial(self._timed, functools.partial(runner.run, parts))
                logits = probing.run_compiled(runner.mode, where, work)
                if runner is not plain:
                    self._compare(logits, self._timed(functools.partial(plain.run, parts)), where)

    def _shapes(self, runner: Runner, thorough: bool) -> Iterator[tuple[int, int]]:
        budgets, most = self._task.budgets, runner.spans()[-1]
        longest = budgets.max_total_tokens + (budgets.max_input_tokens if self._task.seq2seq else 0)
        if runner.mode.bucketed:  # largest first, so that the smaller graphs fit into its memory
            counts = [1 << power for power in reversed(range(MAX_BATCH_SIZE.bit_length()))]
            spans = runner.spans()
            reached = (
                (rows, span)
                for span in spans[::-1]
                for rows in counts
                if rows * longest + 2 > span // 2 or span == spans[0]
            )
            yield from reached if thorough else [(5, 192), (1, 64)]
        else:
            yield from ((5, 192), (1, 64), (1, min(longest + 2, most)))
            if thorough:
                yield from ((2, 64), (MAX_BATCH_SIZE, min(most, _WIDEST_UNBUCKETED)))

    def past(self, runner: Runner) -> CacheEntry:
        """A real sequence's blocks, which hold until the next real step. After made-up keys, rounding grows tenfold."""
        sample = self._samples[-1]
        entry = CacheEntry(sample.ids[: 3 * BLOCK], sample.source)
        try:
            runner([(entry, entry.pending)])
            return dataclasses.replace(entry)
        finally:
            runner.kv_cache.release(entry)

    def made_up_step(self, runner: Runner, past: CacheEntry, rows: int, span: int, seed: int) -> list[Part]:
        """Sequences that fill the span, if they can, by repeating the past's blocks."""
        budgets, rng, parts = self._task.budgets, random.Random(seed), []
        share = max(2, (span - 2) // rows)
        source = min(budgets.max_input_tokens, max(share // 2, share - budgets.max_total_tokens)) if past.source else 0
        length = min(share - source, budgets.max_total_tokens)
        repeated = itertools.chain(past.blocks, itertools.cycle(past.blocks[-2:]))
        *shared, last = itertools.islice(repeated, (length - 1) // BLOCK + 1)
        for row in range(1, rows + 1):
            entry = CacheEntry([rng.choice(past.ids)] * length, [0] * source, cached=length - 1)
            entry.blocks = [*shared, runner.kv_cache.size // BLOCK - row]  # Each writes to a copy of the last.
            entry.source_blocks = past.source_blocks[:1] * (source // BLOCK + 1)
            parts.append((entry, 1))
        for tensor in runner.kv_cache.tensors:
            blocks = tensor.unflatten(0, (-1, BLOCK))
            blocks[-rows:] = blocks[last].clone()
        return parts

    def timed_calls(self, runner: Runner) -> list[Callable[[], object]]:
        past = self.past(runner)
        return [
            functools.partial(runner.run, self.made_up_step(runner, past, *shape, 0)) for shape in ((1, 64), (8, 512))
        ]

    def _timed(self, work: Callable[[], list[Logits]]) -> torch.Tensor:
        started = time.perf_counter()
        found = work()
        self.slowest_step = max(self.slowest_step, time.perf_counter() - started)
        return torch.stack([each.whole() for each in found])

    def _compare(self, logits: torch.Tensor, expected: torch.Tensor, where: str) -> None:
        (error, offset), dtype = _distance(logits, expected), self._task.model.dtype
        allowed = max(FLOAT32_LOGITS if dtype == torch.float32 else SIXTEEN_BIT_LOGITS, 3 * self.rounding)
        if (error > allowed + 2 * torch.finfo(dtype).eps * offset).any():
            raise probing.wrong_numbers(where, f"the logits differ from the stock model's by {error.max():.2%}")


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's error and mean, over its spread. A constant added to a row only coarsens its rounding."""
    logits, expected = logits.nan_to_num(neginf=0), expected.nan_to_num(neginf=0)
    spread = expected.std(dim=1).clamp(min=1e-6)
    return (logits - expected).std(dim=1) / spread, expected.mean(1).abs() / spread
