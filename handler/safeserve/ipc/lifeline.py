"""Ties a process group's life to a pipe that its owner holds open.

When the owner's end closes, for whatever reason, Linux sends SIGKILL to the whole group. Unlike a parent-death signal
this reaches grandchildren such as compilers, and unlike watching for end of file it reaches a stuck process.
"""

import fcntl
import os
import signal

_owned: set[int] = set()


class Lifeline:
    """The owner's side. `end` is passed to the child, which calls `hold`."""

    def __init__(self) -> None:
        self.end, self._owned = os.pipe()
        _owned.add(self._owned)

    def cut(self) -> None:
        # In this order, our copy of `end` carries the signal even if the child is dead and only its children remain.
        _owned.discard(self._owned)
        os.close(self._owned)
        os.close(self.end)


def hold(end: int) -> None:
    """Makes this process the leader of a group that dies with the lifeline. `end` must stay open."""
    os.setpgid(0, 0)
    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(end, 1)
    except BlockingIOError:
        return
    os._exit(1)  # It was cut before we held it.


def _let_go_in_child() -> None:
    """A forked child of the owner would otherwise keep every lifeline whole after the owner's death."""
    while _owned:
        os.close(_owned.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
