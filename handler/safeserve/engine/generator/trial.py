"""Tries out work that a caller has shaped in a forked process, where it may crash or run on without harm."""

import contextlib
import faulthandler
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

_CPU_SECONDS, _SECONDS = 0.5, 10.0
_STACK_BYTES = 2 << 20  # less than the engine has, so that what fits here fits there


class Trial:
    def __init__(self, work: Callable[[], object]) -> None:
        """`work` must not touch the device."""
        if (pid := os.fork()) == 0:
            _run(work)
        self._pid = pid

    def ended_well(self, wait: float) -> bool | None:
        """None while it runs. An exception counts as a good end, since the engine can catch that too."""
        deadline = time.monotonic() + wait
        while not (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.001)
        return ended[1] == 0


def _run(work: Callable[[], object]) -> NoReturn:
    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()
        os._exit(0)

    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # Its signal ends the process.
        threading.stack_size(_STACK_BYTES)
        (thread := threading.Thread(target=quietly)).start()
        thread.join(_SECONDS)
    finally:
        os._exit(1)
