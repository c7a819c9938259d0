"""Tells a queue that fails its callers from one that is only long. It has no clock of its own.

As in CoDel, a burst may queue for as long as it needs, and only a queue that stands is cut short. But patient callers
who each wait for an answer before they ask again make such a queue too, and refusing them would help nobody. So it also
takes signs that more comes than can be answered: callers give up, or the queue keeps growing.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

_SIGNS, _SIGNS_APART, _REMEMBERED = 3, 0.25, 10.0  # So many signs, so far apart, within so many seconds.
_LEAST_PATIENCE = 0.1  # A caller who leaves sooner has not waited for an answer.
_SHARE_OF_PATIENCE = 0.25  # The wait is only estimated, and those who came later may go first.
_GENERATORS_SHARE = 0.6  # Nobody goes first in a batch, and a small batch wastes the engine.
_SHORT_WAIT = 0.5  # where nobody's patience is known
_STANDING_WAIT = 1.0
_LARGEST_POOL = 128  # Up to so many requests, a queue may grow because one program is starting its threads.
_ANSWERS_PER_DEPARTURE = 4  # Some callers always leave.
_ALIKE = 4  # times more or less work
_QUIET, _LONGEST = 2.0, 30.0  # It ends after this long without a refusal, and has to be shown anew after that long.


class _Sign(NamedTuple):
    at: float
    work: float
    wait: float  # the longest that such callers should be given
    left: bool = False


class Overload:
    def __init__(self, generates: bool) -> None:
        self._share_of_patience = _GENERATORS_SHARE if generates else _SHARE_OF_PATIENCE
        self._signs: deque[_Sign] = deque(maxlen=4 * _SIGNS)
        self._most_open, self._most_open_at = 0, -math.inf
        self._credit = 0.0  # the work of departures that recent answers outweigh
        self._began = self._refused_at = -math.inf

    def is_on(self, now: float) -> bool:
        return now - self._refused_at < _QUIET and now - self._began < _LONGEST

    @property
    def longest_wait(self) -> float:
        return statistics.median(sign.wait for sign in self._signs)

    @property
    def sizes(self) -> tuple[float, float]:
        """The work of the requests that are to blame. Less goes first anyway, and more is a patient bulk caller's."""
        usual = statistics.median(sign.work for sign in self._signs)
        return usual / _ALIKE, usual * _ALIKE

    @property
    def knows_patience(self) -> bool:
        return all(sign.left for sign in list(self._signs)[-_SIGNS:])

    def note_queue(self, length: int, work: float, wait: float, now: float) -> None:
        """A request has come, which the `length` open ones would hold up for `wait` seconds."""
        has_grown = length > self._most_open
        if has_grown and length > _LARGEST_POOL and wait > _STANDING_WAIT:
            self._note(_Sign(now, work, _SHORT_WAIT))
        if has_grown or now - self._most_open_at > _REMEMBERED:
            self._most_open, self._most_open_at = length, now

    def note_answer(self, work: float) -> None:
        self._credit += work / _ANSWERS_PER_DEPARTURE

    def note_departure(self, work: float, waited: float, now: float) -> None:
        if waited < _LEAST_PATIENCE:
            return
        if self._credit >= work:
            self._credit = min(self._credit, _SIGNS * work) - work
        else:
            self._note(_Sign(now, work, self._share_of_patience * waited, left=True))

    def refuses(self, work: float, seconds: float, wait: float, now: float) -> bool:
        """For a request that needs these `seconds` of the engine, and that the others would hold up for `wait`."""
        if not self.is_on(now):
            while self._signs and now - self._signs[0].at > _REMEMBERED:
                self._signs.popleft()
            if len(self._signs) < _SIGNS:
                return False
        least, most = self.sizes
        # Its own work takes from its caller's patience too. But some wait has to be allowed, or the engine would idle.
        if wait <= max(self.longest_wait - seconds, self.longest_wait / 4) or not least <= work <= most:
            return False
        if not self.is_on(now):
            self._began = now
        self._refused_at = now
        return True

    def _note(self, sign: _Sign) -> None:
        if not self._signs or sign.at - self._signs[-1].at >= _SIGNS_APART:
            self._signs.append(sign)
