"""Decides whether a request fits beside those that are open: by their number, their bytes and their work.

Each rule leaves room for a request that is smaller than those that fill the server. It has no clock of its own.
"""

import math
from collections import deque
from dataclasses import dataclass

from safeserve.core.errors import Refusal
from safeserve.core.requests import Answering, Decoding, Entailment, Limits, Tagging, Text, cost
from safeserve.core.settings import Settings
from safeserve.wire.message import Request

_LARGEST_BODIES = 6  # the default of max_open_bytes
_TINY_BODY = 1024  # max_open_requests bounds these well enough
_CHARACTERS_PER_TOKEN = 4
_USUAL_NEW_TOKENS = 256
_PROMPT_WEIGHT = 0.1  # of a prompt's token against a generated one
_TELLING_SECONDS = 0.25  # A quicker request measures our overhead, and not the model.
_LONGEST_RETRY = 30
_LEAST_DRAIN_SECONDS = 15.0


@dataclass(frozen=True)
class _Open:
    size: int
    work: float
    opened_at: float
    share_before: float


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._most_bytes = settings.max_open_bytes or _LARGEST_BODIES * settings.max_body_bytes
        self._open: dict[str, _Open] = {}
        self._bytes = 0
        self._work = 0.0
        # The open requests share the engine. This adds up the seconds of it that any one of them has had.
        self._share = self._shared_at = 0.0
        self._finished: deque[tuple[float, float, float]] = deque(maxlen=32)  # work, share and latency
        self._stop_at = math.inf

    def stop_by(self, deadline: float) -> None:
        self._stop_at = deadline

    def _closed(self, now: float) -> bool:
        """Whether the server is stopping, and a new request might not be finished in time."""
        slowest = max((latency for _, _, latency in list(self._finished)), default=0.0)
        return self._stop_at - now < max(_LEAST_DRAIN_SECONDS, 2 * slowest)

    def drained(self, now: float) -> bool:
        return self._closed(now) and not self._open

    def out_of_time(self, now: float) -> bool:
        return now >= self._stop_at

    def check_bytes(self, size: int) -> None:
        """A body may take half of what is free. This needs no decoding, so a refusal costs almost nothing."""
        if self._open and size > max(_TINY_BODY, (self._most_bytes - self._bytes) / 2):
            raise self._refusal(
                f"The server holds {self._bytes:,} bytes of open requests, which leaves no room for {size:,} more; "
                f"the limit is {self._most_bytes:,} (max_open_bytes)."
            )

    def admit(self, request_id: str, size: int, work: float, now: float) -> None:
        """Raises Refusal."""
        self._advance(now)
        if self._stop_at < math.inf and self._closed(now):
            raise Refusal("The server is stopping.", 1)
        if len(self._open) >= (most := self._settings.max_open_requests):
            raise self._refusal(f"The server has {most:,} open requests, which is the limit (max_open_requests).")
        self.check_bytes(size)
        # Requests take turns, so another holds this one up for no longer than this one's own work takes.
        pace, limit = self._pace(), self._settings.request_timeout / 2
        if self._work * pace > limit and (wait := sum(min(left, work * pace) for left in self._left(pace))) > limit:
            raise self._refusal(
                f"The open requests would hold this one up for about {wait:.0f} s, which is more than half of "
                "request_timeout."
            )
        self._open[request_id] = _Open(size, work, now, self._share)
        self._bytes, self._work = self._bytes + size, self._work + work

    def release(self, request_id: str, now: float, measures_pace: bool = False) -> None:
        self._advance(now)
        entry = self._open.pop(request_id)
        self._bytes, self._work = self._bytes - entry.size, self._work - entry.work
        if measures_pace and entry.work and now - entry.opened_at >= _TELLING_SECONDS:
            self._finished.append((entry.work, self._share - entry.share_before, now - entry.opened_at))

    def _advance(self, now: float) -> None:
        if self._open:
            self._share += (now - self._shared_at) / len(self._open)
        self._shared_at = now

    def _pace(self) -> float:
        """Seconds for a unit of work. It is zero until a request has shown it."""
        work = sum(work for work, _, _ in self._finished)
        return sum(share for _, share, _ in self._finished) / work if work else 0.0

    def _left(self, pace: float) -> list[float]:
        """The seconds of work that each open request has left."""
        return [max(0.0, each.work * pace - (self._share - each.share_before)) for each in self._open.values()]

    def _refusal(self, message: str) -> Refusal:
        """There is room again once the first of the open requests is done, and it gets about half of the steps."""
        soonest = 2 * min(self._left(self._pace()), default=0.0)
        return Refusal(message, min(max(1, math.ceil(soonest)), _LONGEST_RETRY))


def estimate_work(request: Request, max_tokens: int) -> float:
    """In tokens, roughly. Only the proportions matter, since the pace is measured in the same unit."""
    return sum(_work(text, record.options, max_tokens) for record in request.records for text in record.texts)


def _work(text: Text, options: Limits | Decoding, max_tokens: int) -> float:
    tokens = 2 + cost(text, options) / _CHARACTERS_PER_TOKEN
    if isinstance(options, Decoding):
        new_tokens = min(options.config.get("max_new_tokens") or _USUAL_NEW_TOKENS, max_tokens)
        sequences = options.count * options.config.get("num_beams", 1)
        return sequences * (_PROMPT_WEIGHT * min(tokens, max_tokens) + new_tokens)
    if isinstance(options, Tagging | Answering):  # Windows cover the whole text.
        return tokens
    return min(tokens, max_tokens * (len(options.candidate_labels) if isinstance(options, Entailment) else 1))
