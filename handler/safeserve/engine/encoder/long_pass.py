"""A forward pass over a long text, which pauses between its operations so that short texts need not wait for it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

from safeserve.engine.encoder.runner import Vectors

LONG_TEXT = 512  # tokens; a longer text gets such a pass

Pause = Callable[[float], None]  # takes the share of the work that is done


class LongPass:
    """Its thread only holds its place. That thread and the scheduler's never run at the same time."""

    def __init__(self, work: Callable[[Pause], Vectors]) -> None:
        self.progress = 0.0
        self.outcome: Future[Vectors] = Future()
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._until, self._abandoned = 0.0, False
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def advance(self, seconds: float) -> None:
        """Until its first pause after this time, or until it has an outcome."""
        self._until = time.monotonic() + seconds
        self._resumed.release()
        self._paused.acquire()

    def abandon(self) -> None:
        self._abandoned = True
        self.advance(0)

    def _run(self, work: Callable[[Pause], Vectors]) -> None:
        try:
            self._wait_for_turn()
            self.outcome.set_result(work(self._pause))
            self.progress = 1.0
        except BaseException as error:
            # A traceback would keep the pass's arrays alive.
            self.outcome.set_exception(error.with_traceback(None))
        self._paused.release()

    def _pause(self, progress: float) -> None:
        self.progress = progress
        if time.monotonic() >= self._until:
            self._paused.release()
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._resumed.acquire()
        if self._abandoned:
            raise CancelledError
