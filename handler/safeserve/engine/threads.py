"""Uses fewer threads while other processes have the cores.

The threads of an operation wait for each other at its end. If one of them has no core, every operation lasts a time
slice of the kernel's, and two threads are several times slower than one. The kernel counts how long each thread has
waited for a core, a container's CPU quota included, and that count decides how many threads the next steps get.
"""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

# All times are seconds of steps, so the share of the work that is spent on trying is the same at any load.
_WINDOW = 0.2
_LOOK_EVERY = 0.05
# Threads that wait for a core, on average. On two cores the host and its callers cause about 0.5, where two threads
# are still the quicker, and one busy process causes 1.
_TOLERATED = 0.7
_FIRST_RETRY, _LAST_RETRY = 0.25, 4.0


class ThreadGovernor:
    def __init__(self, most: int, apply: Callable[[int], None], read_wait: Callable[[], float]) -> None:
        """`read_wait` gives the seconds that this process's threads have waited for a core since its last call."""
        self._all = self._most = self._count = most
        self._apply, self._read_wait = apply, read_wait
        self._clock = self._looked_at = self._window_began = self._retry_at = 0.0
        self._waited = 0.0  # in this window
        self._retry_after = _FIRST_RETRY
        read_wait()

    def limit_to(self, share: float) -> None:
        """A larger share is taken up at the next try."""
        self._most = max(1, int(share * self._all))
        if self._count > self._most:
            self._use(self._most)

    def after_step(self, seconds: float) -> None:
        self._clock += seconds
        if self._most == 1 or self._clock - self._looked_at < _LOOK_EVERY:
            return
        self._looked_at, self._waited = self._clock, self._waited + self._read_wait()
        window = self._clock - self._window_began
        if self._count > 1 and self._waited > _TOLERATED * max(window, _WINDOW):
            self._use(max(1, self._count - math.ceil(self._waited / window)))
            self._retry_at = self._clock + self._retry_after
            self._retry_after = min(2 * self._retry_after, _LAST_RETRY)
        elif window < _WINDOW:
            return
        elif self._count == self._most:
            self._retry_after = max(self._retry_after / 2, _FIRST_RETRY)
        elif self._clock >= self._retry_at:
            self._use(self._most)
        self._window_began, self._waited = self._clock, 0.0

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
