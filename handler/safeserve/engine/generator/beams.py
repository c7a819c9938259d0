"""Beam search on the KV cache, a step at a time. It finds the texts that transformers' generate() finds."""

import numpy as np

from safeserve.engine.generator.kv_cache import CacheEntry
from safeserve.engine.generator.logits import Logits, Scores, best, log_sum_exp
from safeserve.engine.generator.runner import GeneratorRunner
from safeserve.engine.generator.sequence import Sequence


class BeamSearch:
    def __init__(self, runner: GeneratorRunner, sequence: Sequence) -> None:
        self._runner, self._sequence, self._prompt = runner, sequence, sequence.prompt
        self._ends = self._prompt.config.get("eos_token_id", [])
        self._length_penalty = self._prompt.config.get("length_penalty", 1.0)
        self._beams = [CacheEntry(list(self._prompt.ids), [])]  # best first
        self._sums = [0.0]  # of each beam's log-probabilities
        self._finished: list[tuple[float, list[int]]] = []  # scores and tokens, best first

    def step(self) -> None:
        count = min(self._beams[0].pending, self._runner.task.budgets.max_batch_prefill_tokens)
        rows = self._runner([(beam, count) for beam in self._beams])
        if self._beams[0].pending:  # The prompt has not been read to its end.
            return
        written = len(self._beams[0].ids) + 1 - len(self._prompt.ids)
        self._continue(self._choose(rows, written))
        if not self._beams or self._cannot_improve(written):
            self._finish()

    def survives(self, error: Exception) -> bool:
        return self._runner.survives(error)

    def close(self) -> None:
        self._continue([])

    def _choose(self, rows: list[Logits], written: int) -> list[tuple[CacheEntry, int, float]]:
        """The beams that go on, each with its token and its new sum. Those that end are set aside."""
        width = self._prompt.beams
        sums = np.stack([self._scores(beam, row) for beam, row in zip(self._beams, rows, strict=True)])
        sums += np.array(self._sums, np.float32)[:, None]
        going_on = []
        # So many that enough go on, even if every beam's best tokens are ends.
        for rank, place in enumerate(best(sums.ravel(), max(2, 1 + len(self._ends)) * width).tolist()):
            row, token = divmod(place, sums.shape[1])
            beam, total = self._beams[row], float(sums[row, token])
            if token not in self._ends and written < self._prompt.budget:
                going_on.append((beam, token, total))
            elif rank < width:
                self._finished.append((total / written**self._length_penalty, [*beam.ids, token]))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        return going_on[:width]

    def _scores(self, beam: CacheEntry, logits: Logits) -> Scores:
        scores = self._sequence.sampler.adjust(beam.ids, logits.whole() - np.float32(logits.total))
        return scores - np.float32(log_sum_exp(scores)) if self._prompt.config.get("renormalize_logits") else scores

    def _continue(self, chosen: list[tuple[CacheEntry, int, float]]) -> None:
        """Beams are dropped before others are split, so that they never hold more blocks than admission has counted."""
        kv_cache, parents = self._runner.kv_cache, [beam for beam, _, _ in chosen]
        for beam in self._beams:
            if beam not in parents:
                kv_cache.release(beam)
        self._beams = [kv_cache.fork(beam) if beam in parents[:place] else beam for place, beam in enumerate(parents)]
        self._sums = [total for _, _, total in chosen]
        for beam, (_, token, _) in zip(self._beams, chosen, strict=True):
            beam.ids.append(token)

    def _cannot_improve(self, written: int) -> bool:
        early_stopping = self._prompt.config.get("early_stopping", False)
        if len(self._finished) < self._prompt.beams:
            return False
        length = self._prompt.budget if early_stopping == "never" and self._length_penalty > 0 else written
        return early_stopping is True or self._sums[0] / length**self._length_penalty <= self._finished[-1][0]

    def _finish(self) -> None:
        _, ids = self._finished[min(self._prompt.options.rank, len(self._finished) - 1)]
        self._sequence.end_with(ids[len(self._sequence.ids) :])
