"""Threads for work that is long or may never end, such as parsing a large body, a user's hook or a download."""

import contextvars
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    """One thread, which does not keep the process from exiting as an executor's would. Cancelled work is skipped."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._busy_since = math.inf
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def busy_for(self) -> float:
        """The seconds that the work under way has taken."""
        return max(0.0, time.monotonic() - self._busy_since)

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        context, call = contextvars.copy_context(), [function, *arguments]
        future.add_done_callback(lambda _: call.clear())  # A cancelled one must not keep a body alive in the queue.
        self._queue.put((future, lambda: context.run(*call)))
        return future

    def close(self) -> None:
        """It ends after the work that it has been given."""
        self._queue.put(None)

    def _work(self) -> None:
        while item := self._queue.get():
            if item[0].set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                _run(*item)
                self._busy_since = math.inf
            del item  # Its result may be large.


class Lanes:
    """One owner's lanes. A body waits only for those that are within about eight times its size."""

    def __init__(self) -> None:
        self._lanes: dict[int, Lane] = {}

    def for_size(self, size: int) -> Lane:
        if (kind := size.bit_length() // 3) not in self._lanes:
            self._lanes[kind] = Lane()
        return self._lanes[kind]

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()


def _run(future: "Future[T]", work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
