import contextlib
import socket

from safeserve.ipc.channel import Channel


@contextlib.contextmanager
def channels():
    """The supervisor's end, which never blocks, and the engine's."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        yield Channel(ours), Channel(theirs)
