"""Uses fewer threads while other processes have the cores.

The threads of an operation wait for each other at its end. If one of them has no core, every operation lasts a time
slice of the kernel's, and two threads are several times slower than one. The kernel counts how long each thread has
waited for a core, a container's CPU quota included, and that count decides how many threads the next steps get.
"""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

_WINDOW = 0.2  # seconds of steps between two decisions
_TOLERATED = 0.45  # threads that wait for a core, on average. The host and the worker cause up to about 0.3.
_FIRST_RETRY, _LAST_RETRY = 1.0, 8.0  # seconds after which all the threads are tried again


class ThreadGovernor:
    def __init__(self, most: int, apply: Callable[[int], None], read_wait: Callable[[], float]) -> None:
        """`read_wait` gives the seconds that this process's threads have waited for a core since its last call."""
        self._most = self._count = most
        self._apply, self._read_wait = apply, read_wait
        self._stepped = 0.0
        self._retry_after, self._retry_at = _FIRST_RETRY, 0.0
        read_wait()

    def after_step(self, seconds: float, now: float) -> None:
        self._stepped += seconds
        if self._most == 1 or self._stepped < _WINDOW:
            return
        waiting, self._stepped = self._read_wait() / self._stepped, 0.0
        if waiting > _TOLERATED and self._count > 1:
            self._use(max(1, self._count - math.ceil(waiting)))
            self._retry_at = now + self._retry_after
            self._retry_after = min(2 * self._retry_after, _LAST_RETRY)
        elif self._count == self._most:
            self._retry_after = _FIRST_RETRY
        elif now >= self._retry_at:
            self._use(self._most)

    def _use(self, count: int) -> None:
        self._count = count
        self._apply(count)


class CoreWait:
    """Reads the wait from /proc. Where the kernel does not count it, it stays zero, and so the threads stay too."""

    def __init__(self) -> None:
        self._before: dict[str, int] = {}

    def __call__(self) -> float:
        waited = {}
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                waited[thread.name] = int((thread / "schedstat").read_bytes().split()[1])
        nanoseconds = sum(total - self._before.get(name, 0) for name, total in waited.items())
        self._before = waited
        return nanoseconds / 1e9
