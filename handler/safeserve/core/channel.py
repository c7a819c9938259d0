"""Pickled messages over a socket pair. Both ends are our own processes, running the same code."""

import pickle
import socket
import struct
from typing import Any

_HEADER = struct.Struct("!Q")


class Channel:
    """Works on a blocking socket, and on a non-blocking one, where what cannot be sent yet waits for `flush`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def backlog(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: Any) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outgoing += _HEADER.pack(len(payload)) + payload
        self.flush()

    def flush(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # The other end is gone, which the next `receive` reports.
            self._outgoing.clear()

    def receive(self, wait: bool = False) -> list[Any]:
        """The messages completed by one read, which may be none. Raises EOFError once the other end is gone."""
        try:
            data = self.socket.recv(1 << 17, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise EOFError
        self._incoming += data
        messages = []
        while len(self._incoming) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[_HEADER.size : end]))
            del self._incoming[:end]
        return messages
