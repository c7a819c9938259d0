"""Decides whether a request fits beside those that are open: by their number, their bytes and their work.

Each rule leaves room for a request that is smaller than those that fill the server. It has no clock of its own.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

from safeserve.core.errors import Refusal, Stopping
from safeserve.core.jobs import PROMPT_WEIGHT, Input, Result, cost, passes
from safeserve.core.options import (
    EntityOptions,
    Options,
    QuestionOptions,
    SamplingParams,
)
from safeserve.core.settings import HOST_MESSAGE_LIMIT, Settings
from safeserve.service.overload import Overload
from safeserve.wire.message import Request

_LARGEST_BODIES = 6  # the default of max_open_bytes
_TINY_BODY = 1024  # max_open_requests bounds these well enough
_CHARACTERS_PER_TOKEN = 4
_FIRST_COMPLETION_TOKENS = 32  # the guess until some have been seen
_RECENT = 32  # requests
_LONGEST_RETRY = 30
OVERLOADED = "More requests come than the model can answer in time."
_SAMPLE = 32  # requests. Going through a thousand for each new one would itself overload the server.
_RESTED = 1.0  # seconds without an open request, after which any overload is over
LEAST_DRAIN_SECONDS = 15.0


@dataclass(frozen=True)
class _Open:
    size: int
    work: float  # tokens
    opened_at: float


def most_open_bytes(settings: Settings) -> int:
    return settings.max_open_bytes or _LARGEST_BODIES * max(settings.max_body_bytes, HOST_MESSAGE_LIMIT)


class Admission:
    def __init__(self, settings: Settings, max_tokens: int, generates: bool = False) -> None:
        self._generates = generates
        self._overload, self._speed = Overload(generates), 0.0  # the last that was known
        self._settings = settings
        self._max_tokens = max_tokens
        self._most_bytes = most_open_bytes(settings)
        self._open: dict[str, _Open] = {}
        self._bytes = 0
        self._latencies: deque[float] = deque(maxlen=_RECENT)
        self._completion_tokens: deque[float] = deque([_FIRST_COMPLETION_TOKENS], maxlen=_RECENT)
        self._stop_at = math.inf
        self._released_at = self._answered_at = 0.0
        self._hopeless: list[str] = []

    def check_bytes(self, size: int, speed: float | None, now: float) -> None:
        """A body may take half of what is free. This needs no decoding, so a refusal costs almost nothing."""
        if self._open and size > max(_TINY_BODY, (self._most_bytes - self._bytes) / 2):
            message = (
                f"The server holds {self._bytes:,} bytes of open requests, which leaves no room for {size:,} more; "
                f"the limit is {self._most_bytes:,} (max_open_bytes)."
            )
            raise self._refusal(message, speed, now)

    def admit(
        self,
        request_id: str,
        size: int,
        work: float,
        speed: float | None,
        now: float,
        pace: float | None = None,
        streamed: bool = False,
    ) -> None:
        """Raises Refusal. `speed` and `pace` are the engine's, as in a StepResult."""
        if self._closed(now):
            raise Stopping("The server is stopping.", 1)
        if len(self._open) >= (most := self._settings.max_open_requests):
            message = f"The server has {most:,} open requests, which is the limit (max_open_requests)."
            raise self._refusal(message, speed, now)
        self.check_bytes(size, speed, now)
        if not self._open and now - self._released_at > _RESTED:
            self._overload = Overload(self._generates)
        # Refusals keep the backlog short, and the engine then stops telling its speed.
        self._speed = speed or pace or (self._speed if self._overload.is_on(now) else 0.0)
        if self._speed:
            self._check_wait(work, self._speed, bool(speed), streamed, now)
        self._open[request_id] = _Open(size, work, now)
        self._bytes += size

    def _check_wait(self, work: float, speed: float, has_backlog: bool, streamed: bool, now: float) -> None:
        # Requests take turns, so another holds this one up for no longer than this one's own work takes.
        delays = [min(left, work / speed) for left in self._seconds_left(speed, now)]
        wait = len(self._open) * statistics.fmean(delays or [0])
        limit, setting = self._settings.time_allowed(streamed)
        if has_backlog and wait > limit / 2:
            message = f"The open requests would hold this one up for about {wait:.0f} s, over half of {setting}."
            raise self._refusal(message, speed, now)
        if not self._generates:  # A generator's open requests grow in number until its batch is full, and rightly so.
            self._overload.note_queue(len(self._open), work, wait, now)
        was_on = self._overload.is_on(now)
        if self._overload.refuses(work, work / speed, wait, now):
            if self._overload.knows_patience and not was_on:
                self._find_the_hopeless(speed)
            raise self._refusal(OVERLOADED, speed, now)

    def release(self, request_id: str, now: float, result: Result | None = None) -> None:
        entry = self._open.pop(request_id)
        self._bytes -= entry.size
        self._released_at = now
        if result:
            self._latencies.append(now - entry.opened_at)
            self._overload.note_answer(entry.work)
            self._answered_at = now
        if result and result.generated_tokens:
            self._completion_tokens.append(result.generated_tokens / len(result.predictions))

    def note_departure(self, request_id: str, now: float) -> None:
        """For an open request that its caller has given up, with nothing to show for the wait."""
        entry = self._open[request_id]
        self._overload.note_departure(entry.work, now - entry.opened_at, now)

    def take_the_hopeless(self) -> list[str]:
        """The open requests that should be refused after all, since their callers will have left before their turn."""
        hopeless, self._hopeless = self._hopeless, []
        return hopeless

    def _find_the_hopeless(self, speed: float) -> None:
        """The newest can still be served."""
        room, (least, most) = 2 * self._overload.longest_wait * speed, self._overload.sizes
        for request_id, entry in reversed(self._open.items()):
            if least <= entry.work <= most:
                self._hopeless += [request_id] if room < 0 else []
                room -= entry.work

    def estimate_work(self, request: Request) -> float:
        usual = statistics.fmean(list(self._completion_tokens))  # a copy, since another thread may add to it
        return sum(self._work(text, record.options, usual) for record in request.records for text in record.texts)

    def stop_by(self, deadline: float) -> None:
        self._stop_at = deadline

    def drained(self, now: float) -> bool:
        return self._closed(now) and not self._open

    def out_of_time(self, now: float) -> bool:
        return now >= self._stop_at

    def _closed(self, now: float) -> bool:
        """Whether the server is stopping, and a new request might not be finished in time."""
        return self._stop_at - now < max(LEAST_DRAIN_SECONDS, 2 * max(list(self._latencies), default=0.0))

    def _work(self, text: Input, options: Options, usual_completion: float) -> float:
        tokens = 2 + cost(text, options) / _CHARACTERS_PER_TOKEN
        if isinstance(options, SamplingParams):  # Clients ask for far more new tokens than a model usually gives.
            new_tokens = min(options.config.get("max_new_tokens") or math.inf, usual_completion)
            new_tokens = max(new_tokens, min(options.config.get("min_new_tokens", 0), self._max_tokens))
            return options.count * (PROMPT_WEIGHT * min(tokens, self._max_tokens) + new_tokens)
        if (
            isinstance(options, EntityOptions | QuestionOptions) or options.split
        ):  # Windows or pieces cover the whole text.
            return tokens
        return min(tokens, passes(text, options) * self._max_tokens)

    def _seconds_left(self, speed: float, now: float) -> list[float]:
        """Of the engine's time, for a sample of the open requests.

        They have shared it since the last answer. Before that, it mostly went to those that are now answered.
        """
        count = len(self._open)
        sample = list(self._open.values())[:: 1 + count // _SAMPLE]
        shares = ((now - max(each.opened_at, self._answered_at)) / count for each in sample)
        return [max(0.0, each.work / speed - share) for each, share in zip(sample, shares, strict=True)]

    def _refusal(self, message: str, speed: float | None, now: float) -> Refusal:
        """There is room again once the first of the open requests is done, and it gets about half of the steps."""
        soonest = 2 * min(self._seconds_left(speed, now), default=0.0) if speed else 0.0
        return Refusal(message, min(max(1, math.ceil(soonest)), _LONGEST_RETRY))
