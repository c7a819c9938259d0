"""Tells the supervisor that a long step is still getting on."""

import time
from collections.abc import Callable

Beat = Callable[[], None]

_INTERVAL = 0.25


class Heartbeat:
    """Call it wherever some work is done. Calls that follow each other closely send only one message."""

    def __init__(self, send: Beat) -> None:
        self._send = send
        self._sent_at = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._sent_at > _INTERVAL:
            self._sent_at = now
            self._send()
