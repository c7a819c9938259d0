"""Threads for work that may never end, such as a user's hook or a download."""

import contextvars
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """They do not keep the process from exiting, as a ThreadPoolExecutor would. Cancelled work is skipped."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._busy_since = [math.inf] * count
        for place in range(count):
            threading.Thread(target=self._work, args=[place], daemon=True).start()

    @property
    def busy_for(self) -> float:
        """The seconds that the oldest work under way has taken."""
        return max(0.0, time.monotonic() - min(self._busy_since))

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        context, call = contextvars.copy_context(), [function, *arguments]
        future.add_done_callback(lambda _: call.clear())  # A cancelled one must not keep a body alive in the queue.
        self._queue.put((future, lambda: context.run(*call)))
        return future

    def close(self) -> None:
        """They end after the work that they have been given."""
        for _ in range(self._count):
            self._queue.put(None)

    def _work(self, place: int) -> None:
        while item := self._queue.get():
            if item[0].set_running_or_notify_cancel():
                self._busy_since[place] = time.monotonic()
                _run(*item)
                self._busy_since[place] = math.inf
            del item  # Its result may be large.


def _run(future: "Future[T]", work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
