"""Every request that is not answered yet: where it is, and how many engines have died holding it."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import GeneratedToken, Job, Result
from safeserve.core.options import Options, SamplingParams

Outcome = Result | RequestError

_ALONE_AFTER = 2  # deaths
_FAILS_AFTER = 2  # solo deaths
_MOST_TIMES_CLEARED = 3
_CLEARED_AFTER_SECONDS = 1.0
_REFUSAL_SECONDS = 600
_MOST_REFUSED = 1024


@dataclass
class _Entry:
    job: Job
    deadline: float
    engine: int | None = None
    sent_at: float = 0.0
    deaths: int = 0
    solo_deaths: int = 0  # of an eager engine that held nothing else
    times_cleared: int = 0
    tokens: list[GeneratedToken] = field(default_factory=list)

    @property
    def suspect(self) -> bool:
        return self.deaths >= _ALONE_AFTER

    def clear(self, deaths_left: int) -> None:
        """Lifts the suspicion, but only a few times, or a request that crashes late would never be found."""
        if self.deaths > deaths_left and self.times_cleared < _MOST_TIMES_CLEARED and not self.solo_deaths:
            self.deaths, self.times_cleared = deaths_left, self.times_cleared + 1


class Ledger:
    def __init__(self, answer: Callable[[int, Outcome], None]) -> None:
        self._answer = answer
        self._open: dict[int, _Entry] = {}
        # Parts of those, so that a new request does not cost a look at every open one.
        self._unsent: dict[int, _Entry] = {}
        self._replayed: dict[int, _Entry] = {}
        self._refused: dict[bytes, tuple[float, RequestError]] = {}

    def __len__(self) -> int:
        return len(self._open)

    @property
    def replaying(self) -> bool:
        return any(entry.deaths for entry in self._replayed.values())

    def held_by(self, engine: int) -> list[int]:
        return [number for number, entry in self._open.items() if entry.engine == engine]

    def job(self, number: int) -> Job:
        return self._open[number].job

    def holder(self, number: int) -> int | None:
        return self._open[number].engine if number in self._open else None

    def tokens(self, number: int) -> list[GeneratedToken]:
        return self._open[number].tokens if number in self._open else []

    def extend(self, number: int, tokens: list[GeneratedToken]) -> None:
        if entry := self._open.get(number):
            entry.tokens += tokens
            # A generation resumes where it was. If it gets past that place, the death was not its doing.
            entry.clear(deaths_left=0)

    def survived_a_step(self, engine: int, now: float) -> None:
        """A long request that has run on its own for a while stops keeping the others out."""
        if self._unsent:
            for entry in self._replayed.values():
                if entry.engine == engine and now - entry.sent_at >= _CLEARED_AFTER_SECONDS:
                    entry.clear(deaths_left=_ALONE_AFTER - 1)

    def add(self, number: int, job: Job, deadline: float, now: float) -> None:
        for digest in [digest for digest, (until, _) in self._refused.items() if until <= now]:
            del self._refused[digest]
        if self._refused and (refusal := self._refused.get(_digest(job))):
            self._answer(number, refusal[1])
        elif not job.texts:
            self._answer(number, Result([], 0))
        else:
            self._open[number] = self._unsent[number] = _Entry(job, deadline)

    def assign(self, engine: int, now: float) -> dict[int, Job]:
        """The requests to send now.

        After two deaths a request is a suspect. Suspects go one at a time, and the others wait until each is answered
        or cleared. The one with the most deaths meets a new engine first, and so alone: the next death is its own.
        """
        chosen = sorted(self._unsent)
        if suspects := {number: entry for number, entry in sorted(self._replayed.items()) if entry.suspect}:
            running = any(entry.engine is not None for entry in suspects.values())
            chosen = [] if running else [max(suspects, key=lambda number: suspects[number].deaths)]
        for number in chosen:
            entry = self._unsent.pop(number)
            entry.engine, entry.sent_at = engine, now
        return {number: self._open[number].job._replace(resume=tuple(self.tokens(number))) for number in chosen}

    def close(self, number: int, outcome: Outcome, now: float) -> None:
        """Does nothing for a request that has had its answer."""
        self._unsent.pop(number, None)
        self._replayed.pop(number, None)
        if entry := self._open.pop(number, None):
            if isinstance(outcome, RequestError) and outcome.kind is Kind.MODEL_FAILED and entry.deaths:
                if len(self._refused) >= _MOST_REFUSED:
                    del self._refused[next(iter(self._refused))]
                self._refused[_digest(entry.job)] = (now + _REFUSAL_SECONDS, outcome)
            self._answer(number, outcome)

    def close_all(self, error: RequestError, now: float) -> None:
        for number in list(self._open):
            self.close(number, error, now)

    def share_refusals_with(self, other: "Ledger") -> None:
        self._refused = other._refused

    def hand_over(self, heir: "Ledger") -> None:
        for number, entry in self._open.items():
            entry.engine = None
            heir._open[number] = heir._unsent[number] = heir._replayed[number] = entry
        self._open, self._unsent, self._replayed = {}, {}, {}

    def overdue(self, now: float) -> list[int]:
        return [number for number, entry in self._open.items() if now >= entry.deadline]

    def take_back(self, engine: int, eager: bool, cause: str, now: float) -> None:
        """Readies a dead engine's requests for replay."""
        held = self.held_by(engine)
        for number in held:
            entry = self._unsent[number] = self._replayed[number] = self._open[number]
            if eager and len(held) == 1 and entry.suspect:
                entry.solo_deaths += 1
            entry.deaths += 1
            entry.engine = None
            if entry.solo_deaths >= _FAILS_AFTER:
                message = (
                    f"This request ended the engine twice on its own ({cause}). "
                    f"The same request is refused for {_REFUSAL_SECONDS // 60} minutes."
                )
                self.close(number, RequestError(Kind.MODEL_FAILED, message), now)


def _digest(job: Job) -> bytes:
    """Of the texts and the parameters, but for the seed, which is drawn anew for each request."""
    digest = hashlib.sha256(repr(job.texts).encode(errors="replace"))
    for options, _ in itertools.groupby(map(_unseeded, job.options)):
        digest.update(repr(options).encode(errors="replace"))
    return digest.digest()


def _unseeded(options: Options) -> Options:
    return dataclasses.replace(options, seed=None, rank=0, nonce="") if isinstance(options, SamplingParams) else options
