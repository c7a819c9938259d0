"""Lets prompts join and leave at every step, and admits each only when its whole KV cache is reserved."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from safeserve.core.errors import Kind, NotFinite, RequestError
from safeserve.core.jobs import PROMPT_WEIGHT, Completion, GeneratedToken, Job, Result, expect
from safeserve.core.options import SamplingParams
from safeserve.core.prompts import Prompts
from safeserve.diagnostics import catalogue
from safeserve.engine.cpu import Cpu
from safeserve.engine.generator.kv_cache import MAX_BATCH_SIZE, CacheEntry
from safeserve.engine.generator.logits import Logits
from safeserve.engine.generator.prompts import GenerationTask, Prompt
from safeserve.engine.generator.runner import GeneratorRunner
from safeserve.engine.generator.sequence import Sequence
from safeserve.engine.heartbeat import Beat
from safeserve.engine.tokens import token_lists
from safeserve.ipc.messages import StepResult

_PREPARE_SECONDS = 0.05  # of each step, so that a huge request does not stall the running ones
_OVERTAKE_SECONDS = 10.0  # how long others may pass a prompt that is waiting for room
_KEPT_SHARE = 8  # an eighth


class Solo(Protocol):
    """Runs a sequence that cannot be in the batch, such as a beam search."""

    def step(self) -> None: ...
    def survives(self, error: Exception) -> bool: ...
    def close(self) -> None: ...


@dataclass
class _Open:
    job: Job
    waiting: deque[tuple[int, Prompt]] = field(default_factory=deque)
    resumed: dict[int, list[GeneratedToken]] = field(default_factory=dict)  # by the prompt's place
    prepared: int = 0
    completions: dict[int, Completion] = field(default_factory=dict)
    blocked_at: float | None = None


@dataclass(eq=False)
class _Running:
    number: int
    place: int
    sequence: Sequence
    lane: CacheEntry | Solo  # how it runs: in the batch, or on its own
    reported: int  # tokens
    small: bool
    retried: bool = False
    suspect: bool = False  # it was in a step that failed, and runs alone until its next token


def _reserved(running: list[_Running]) -> int:
    return sum(each.sequence.prompt.cache_tokens for each in running)


def _blamed(error: Exception, place: int, what: str) -> RequestError:
    """The failure of one prompt's own work. Another library's message may quote the text, so only its type is told."""
    if isinstance(error, RequestError):
        return RequestError(error.kind, error.message, error.got, None if error.index is None else place)
    return RequestError(Kind.MODEL_FAILED, f"{what} ({type(error).__name__}).", index=place)


class GeneratorScheduler:
    may_overflow = False

    def __init__(
        self,
        task: GenerationTask,
        device: Cpu,
        runner: GeneratorRunner | None,
        beat: Beat,
        solo: Callable[[Sequence], Solo],
    ) -> None:
        """Without a runner, every sequence runs solo."""
        self._task, self._device, self._runner, self._beat, self._solo = task, device, runner, beat, solo
        self._open: dict[int, _Open] = {}
        self._running: list[_Running] = []
        self._answers = StepResult({}, {})
        self.full_step_tokens: float | None = None
        self.shared_step_tokens: float | None = None
        self.batch_tokens = task.budgets.max_batch_prefill_tokens

    @property
    def idle(self) -> bool:
        return not self._open

    def add(self, jobs: dict[int, Job]) -> None:
        for number, job in jobs.items():
            request = self._open[number] = _Open(job)
            for token in job.resume:
                request.resumed.setdefault(token.row, []).append(token)

    def cancel(self, number: int) -> None:
        self._open.pop(number, None)
        for running in [each for each in self._running if each.number == number]:
            self._remove(running)

    def list_tokens(self, job: Job) -> Result | RequestError:
        return token_lists.list_tokens(job, self._task.tokenizer, Prompts())

    def step(self) -> StepResult:
        self._prepare()
        self._admit()
        if parts := self._fill():
            self._run_batch(parts)
        # One of these to a step, since each costs as much as all the batched ones together.
        if solo := next((each for each in self._running if not isinstance(each.lane, CacheEntry)), None):
            self._running.sort(key=lambda each: (each.number == solo.number, each is solo))  # Requests take turns.
            self._run_solo(solo)
        self._report()
        answers, self._answers = self._answers, StepResult({}, {})
        backlog = any(each.waiting and each.prepared == len(each.job.texts) for each in self._open.values())
        tokens = sum(map(len, answers.tokens.values())) + PROMPT_WEIGHT * sum(count - 1 for _, _, count in parts)
        self.full_step_tokens = tokens if backlog else None
        self.shared_step_tokens = tokens if len(self._open) > 1 else None
        return answers

    def _fail(self, number: int, error: RequestError) -> None:
        self.cancel(number)
        self._answers.outcomes.setdefault(number, error)

    def _prepare(self) -> None:
        """A request is checked whole before any of it runs. The one with least left to check goes first."""
        deadline = time.monotonic() + _PREPARE_SECONDS
        for number, request in sorted(self._open.items(), key=lambda item: len(item[1].job.texts) - item[1].prepared):
            job = request.job
            while (place := request.prepared) < len(job.texts) and time.monotonic() < deadline:
                try:
                    options, patience = expect(SamplingParams, job.options[place]), 0 if self._running else 0.01
                    if (
                        (grammar := self._task.grammar(options))
                        and not self._task.seq2seq
                        and not self._task.grammars.is_tried(grammar, patience)
                    ):
                        break
                    request.waiting.append((place, self._task.prepare(job.texts[place], options)))
                except Exception as error:
                    self._fail(number, _blamed(error, place, "could not be prepared"))
                    break
                request.prepared += 1

    def _admit(self) -> None:
        """No request takes more than half of the batch or of the KV cache, unless with its first prompt."""
        capacity, now = self._task.budgets.max_batch_total_tokens, time.monotonic()
        blocked = [(each.blocked_at, number) for number, each in self._open.items() if each.blocked_at]
        starving = min(blocked)[1] if blocked and now - min(blocked)[0] > _OVERTAKE_SECONDS else None
        owed = self._open[starving].waiting[0][1].cache_tokens if starving is not None else 0
        counts = Counter(each.number for each in self._running)
        for number, request in sorted(self._open.items(), key=lambda item: counts[item[0]]):
            while request.waiting and request.prepared == len(request.job.texts):
                place, prompt = request.waiting[0]
                needed = prompt.cache_tokens
                own = [each for each in self._running if each.number == number] if counts[number] else []
                if own and (len(own) >= MAX_BATCH_SIZE // 2 or _reserved(own) + needed > capacity // 2):
                    break
                small = not own and needed <= capacity // _KEPT_SHARE
                owed_to_others = 0 if number == starving else owed
                if len(self._running) >= MAX_BATCH_SIZE or not self._has_room(needed, small, owed_to_others):
                    request.blocked_at = request.blocked_at or now
                    break
                request.waiting.popleft()
                request.blocked_at = None
                counts[number] += 1
                try:  # Only now, because a sampler may be large, and a request may have thousands of prompts.
                    sequence = Sequence(self._task, prompt, place)
                    for token in request.resumed.pop(place, []):
                        sequence.append(token.id, token.logprob, token.likelihoods)
                except Exception as error:
                    self._fail(number, _blamed(error, place, "could not be prepared"))
                    break
                self._running.append(
                    _Running(number, place, sequence, self._lane(sequence), len(sequence.tokens), small)
                )
        self._report()  # A resumed sequence may be finished already.

    def _has_room(self, needed: int, small: bool, owed: int) -> bool:
        """Part of the batch and of the cache is kept for small requests. `owed` is what a starving one waits for."""
        capacity = self._task.budgets.max_batch_total_tokens
        alike = [each for each in self._running if each.small == small]
        kept = capacity // _KEPT_SHARE
        if _reserved(self._running) + needed > capacity:
            return False
        if small:
            return not owed or (
                len(alike) < MAX_BATCH_SIZE // _KEPT_SHARE and _reserved(alike) + needed <= min(kept, capacity - owed)
            )
        fits = (
            len(alike) < MAX_BATCH_SIZE - MAX_BATCH_SIZE // _KEPT_SHARE and _reserved(alike) + needed <= capacity - kept
        )
        return not owed and (fits or not alike)

    def _lane(self, sequence: Sequence) -> CacheEntry | Solo:
        prompt, window = sequence.prompt, self._runner.window if self._runner else None
        if self._runner and prompt.beams == 1 and (window is None or len(prompt.ids) + prompt.budget <= window):
            shares, scope = self._task.shares_prefixes(prompt.options), self._task.scope(prompt.options)
            return CacheEntry(sequence.ids, prompt.source, shares, scope)
        return self._solo(sequence)

    def _fill(self) -> list[tuple[_Running, CacheEntry, int]]:
        """A token to decode for each sequence under way, then prefills, shortest first, up to the step's budget."""
        batched = [(each, each.lane) for each in self._running if isinstance(each.lane, CacheEntry)]
        for _, entry in batched:  # At every step, since a neighbour may have just run the same tokens.
            assert self._runner
            self._runner.kv_cache.reuse(entry)
        if suspects := [pair for pair in batched if pair[0].suspect]:
            batched = suspects[:1]
        parts = []
        room = budget = self._task.budgets.max_batch_prefill_tokens
        for running, entry in sorted(batched, key=lambda pair: pair[1].pending + len(pair[1].pending_source)):
            if entry.cached and entry.pending == 1:
                parts.append((running, entry, 1))
            elif room > len(entry.pending_source) or room == budget:  # An encoder takes its source whole.
                count = max(1, min(entry.pending, room - len(entry.pending_source)))
                parts.append((running, entry, count))
                room -= count + len(entry.pending_source)
        return parts

    def _run_batch(self, parts: list[tuple[_Running, CacheEntry, int]]) -> None:
        assert self._runner
        parts = [part for part in parts if part[0].number in self._open]  # Half of a step may fail a request.
        if not parts:
            return
        try:
            logits = self._runner([(entry, count) for _, entry, count in parts])
        except Exception as error:
            out_of_memory, overflow = catalogue.is_out_of_memory(error), self._is_overflow(error)
            if not overflow and not self._runner.survives(error):
                raise
        else:
            for (running, entry, _), scores in zip(parts, logits, strict=True):
                if not entry.pending:
                    self._choose(running, scores)
            return
        self._device.release_memory()
        self._beat()
        running, entry, count = parts[0]
        if out_of_memory and len(parts) > 1:
            self._run_batch(parts[: len(parts) // 2])
            self._run_batch(parts[len(parts) // 2 :])
        elif out_of_memory and (count > 1 or not running.retried):
            running.retried |= count == 1
            self._run_batch([(running, entry, max(1, count // 2))])
        elif out_of_memory:
            raise MemoryError("there is no memory for a step of one token")
        elif overflow and len(parts) == 1:
            self._fail(running.number, NotFinite.at(running.place))
        else:
            self._isolate([part[0] for part in parts])

    def _is_overflow(self, error: Exception) -> bool:
        return self.may_overflow and isinstance(error, FloatingPointError)

    def _choose(self, running: _Running, logits: Logits) -> None:
        running.suspect = False
        try:
            running.sequence.choose(logits)
        except Exception as error:
            if not self._device.usable():
                raise
            self._fail(running.number, _blamed(error, running.place, "made the sampler fail"))

    def _isolate(self, failed: list[_Running]) -> None:
        """One sequence's NaN can spread to all in its step, so each runs alone until the one at fault is found.

        That one runs solo, with a cache of its own. The others then share their steps again.
        """
        for each in failed:
            each.suspect = len(failed) > 1
        if len(failed) == 1 and self._task.sharded:
            self._fail(failed[0].number, RequestError(Kind.MODEL_FAILED, "made the model fail.", index=failed[0].place))
        elif len(failed) == 1:
            self._leave_lane(failed[0])
            failed[0].lane = self._solo(failed[0].sequence)

    def _run_solo(self, running: _Running) -> None:
        assert not isinstance(running.lane, CacheEntry)
        try:
            running.lane.step()
            return
        except Exception as error:
            if self._is_overflow(error):
                self._fail(running.number, NotFinite.at(running.place))
                return
            if not running.lane.survives(error):
                raise
            cause = catalogue.diagnose(catalogue.describe(error)).cause
        running.lane.close()
        self._device.release_memory()
        if running.retried:
            message = f"made the model fail ({cause})."
            self._fail(running.number, RequestError(Kind.MODEL_FAILED, message, index=running.place))
        else:
            running.retried, running.lane = True, self._solo(running.sequence)

    def _report(self) -> None:
        for running in list(self._running):
            number, sequence, request = running.number, running.sequence, self._open[running.number]
            if fresh := sequence.tokens[running.reported :]:
                self._answers.tokens.setdefault(number, []).extend(fresh)
                running.reported = len(sequence.tokens)
            if sequence.finish:
                self._remove(running)
                request.completions[running.place] = sequence.completion(
                    running.lane.reused if isinstance(running.lane, CacheEntry) else 0
                )
                if len(request.completions) == len(request.job.texts):
                    done = [request.completions[place] for place in range(len(request.job.texts))]
                    prompted, generated = (
                        sum(each.prompt_tokens for each in done),
                        sum(len(each.tokens) for each in done),
                    )
                    self._answers.outcomes[number] = Result(done, prompted, generated)
                    del self._open[number]

    def _remove(self, running: _Running) -> None:
        self._running.remove(running)
        self._leave_lane(running)

    def _leave_lane(self, running: _Running) -> None:
        if not isinstance(running.lane, CacheEntry):
            running.lane.close()
        elif self._runner:
            self._runner.kv_cache.release(running.lane)
