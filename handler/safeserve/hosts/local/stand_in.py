"""A thread that makes calls for the main thread. Between them lie only queues in C, which no signal can break."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Outcome = tuple[Any, Exception | None]


class StandIn:
    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[tuple[Callable[[], Any], queue.SimpleQueue[_Outcome]] | None]
        self._orders, self._closed, self._closing = queue.SimpleQueue(), False, threading.RLock()
        threading.Thread(target=self._run, name="safeserve-calls", daemon=True).start()

    def call(self, work: Callable[[], T]) -> T:
        done: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        with self._closing:
            if self._closed:
                return work()
            self._orders.put((work, done))
        result, error = done.get()
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._orders.put(None)

    def _run(self) -> None:
        while order := self._orders.get():
            work, done = order
            try:
                done.put((work(), None))
            except Exception as error:
                done.put((None, error))
            del order, work, done  # They hold a request, and its reply.
