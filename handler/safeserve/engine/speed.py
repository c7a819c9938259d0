"""How fast the engine works through a backlog, which is what admission needs to know."""

from collections import deque

_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0


class Speedometer:
    """Only a run of full steps counts. A step with room to spare shows the traffic, and not what the engine can do."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, float]] = deque()
        self._work = self._seconds = 0.0

    def after_step(self, work: float | None, seconds: float) -> float | None:
        """`work` is None if the step left nothing waiting. Returns the work done in a second, once that is known."""
        if work is None:
            self._steps.clear()
            self._work = self._seconds = 0.0
            return None
        self._steps.append((work, seconds))
        self._work, self._seconds = self._work + work, self._seconds + seconds
        while self._seconds - self._steps[0][1] > _MOST_SECONDS:
            oldest_work, oldest_seconds = self._steps.popleft()
            self._work, self._seconds = self._work - oldest_work, self._seconds - oldest_seconds
        return self._work / self._seconds if self._seconds >= _LEAST_SECONDS else None
