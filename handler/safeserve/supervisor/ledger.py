"""Every request that is not answered yet: where it is, and how many engines have died holding it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Job, Result, Token

Outcome = Result | RequestError

_ALONE_AFTER = 2  # deaths
_CONVICTED_AFTER = 2  # deaths of an eager engine that held nothing else
_PARDONS = 3
_REFUSAL_SECONDS = 600
_MOST_REFUSED = 1024


@dataclass
class _Entry:
    job: Job
    deadline: float
    engine: int | None = None
    deaths: int = 0
    strikes: int = 0
    pardons: int = 0
    tokens: list[Token] = field(default_factory=list)


class Ledger:
    def __init__(self, answer: Callable[[int, Outcome], None]) -> None:
        self._answer = answer
        self._open: dict[int, _Entry] = {}
        self._refused: dict[bytes, tuple[float, RequestError]] = {}

    def __len__(self) -> int:
        return len(self._open)

    @property
    def replaying(self) -> bool:
        return any(entry.deaths for entry in self._open.values())

    def held_by(self, engine: int) -> list[int]:
        return [number for number, entry in self._open.items() if entry.engine == engine]

    def holder(self, number: int) -> int | None:
        return self._open[number].engine if number in self._open else None

    def tokens(self, number: int) -> list[Token]:
        return self._open[number].tokens if number in self._open else []

    def extend(self, number: int, tokens: list[Token]) -> None:
        if entry := self._open.get(number):
            entry.tokens += tokens
            # A long stream may outlive several engines. If it goes on after a death, that death was not its doing.
            if 0 < entry.deaths < _ALONE_AFTER and entry.pardons < _PARDONS:
                entry.deaths, entry.pardons = 0, entry.pardons + 1

    def add(self, number: int, job: Job, deadline: float, now: float) -> None:
        self._refused = {digest: refusal for digest, refusal in self._refused.items() if refusal[0] > now}
        if self._refused and (refusal := self._refused.get(_digest(job))):
            self._answer(number, refusal[1])
        elif not job.texts:
            self._answer(number, Result([], 0))
        else:
            self._open[number] = _Entry(job, deadline)

    def assign(self, engine: int) -> dict[int, Job]:
        """The requests to send now. After two deaths a request runs alone, so that the next death names its cause."""
        chosen = [number for number, entry in self._open.items() if entry.engine is None]
        if suspects := [number for number, entry in self._open.items() if entry.deaths >= _ALONE_AFTER]:
            chosen = [] if self.held_by(engine) else [number for number in suspects if number in chosen][:1]
        for number in chosen:
            self._open[number].engine = engine
        return {number: self._open[number].job._replace(resume=tuple(self.tokens(number))) for number in chosen}

    def close(self, number: int, outcome: Outcome, now: float) -> None:
        """Does nothing for a request that has had its answer."""
        if entry := self._open.pop(number, None):
            if isinstance(outcome, RequestError) and outcome.kind is Kind.MODEL_FAILED and entry.deaths:
                if len(self._refused) >= _MOST_REFUSED:
                    del self._refused[next(iter(self._refused))]
                self._refused[_digest(entry.job)] = (now + _REFUSAL_SECONDS, outcome)
            self._answer(number, outcome)

    def close_all(self, error: RequestError, now: float) -> None:
        for number in list(self._open):
            self.close(number, error, now)

    def overdue(self, now: float) -> list[int]:
        return [number for number, entry in self._open.items() if now >= entry.deadline]

    def take_back(self, engine: int, eager: bool, cause: str, now: float) -> None:
        """Readies a dead engine's requests for replay."""
        held = self.held_by(engine)
        for number in held:
            entry = self._open[number]
            entry.strikes += eager and len(held) == 1 and entry.deaths >= _ALONE_AFTER
            entry.deaths += 1
            entry.engine = None
            if entry.strikes >= _CONVICTED_AFTER:
                message = (
                    f"This request ended the engine twice on its own ({cause}). "
                    f"The same texts are refused for {_REFUSAL_SECONDS // 60} minutes."
                )
                self.close(number, RequestError(Kind.MODEL_FAILED, message), now)


def _digest(job: Job) -> bytes:
    return hashlib.sha256(repr(job.texts).encode(errors="replace")).digest()
