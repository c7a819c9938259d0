"""Plain lines, so that progress reads the same in a terminal and in a job's log."""

import datetime
import time

from safeserve.core.log import log

_EVERY = 5.0  # seconds


class Progress:
    def __init__(self, total: int, done: int = 0) -> None:
        self._total, self._first = total, done
        self._began = self._said_at = time.monotonic()

    def show(self, done: int) -> None:
        if (now := time.monotonic()) - self._said_at < _EVERY:
            return
        self._said_at, rate = now, (done - self._first) / (now - self._began)
        left = datetime.timedelta(seconds=round((self._total - done) / rate))
        log.info(
            "%s", f"{done:,} of {self._total:,} rows ({done / self._total:.0%}), {rate:,.0f} a second, {left} left"
        )
