"""Time for judging other processes, which leaves out the spells when this one did not run either."""

import time

_LONGEST_GAP = 2.0


class AwakeClock:
    """Its owner reads it several times a second. So a longer gap was `docker pause`, or a machine that slept."""

    def __init__(self) -> None:
        self._read_at, self._now = time.monotonic(), 0.0

    def __call__(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, _LONGEST_GAP)
        self._read_at = read_at
        return self._now
