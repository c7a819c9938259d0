"""Pickled messages over a socket pair. Both ends are our own processes, running the same code."""

import pickle
import socket
import struct
from typing import Any

_HEADER = struct.Struct("!Q")
_READ_BYTES = 1 << 17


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
        """The messages that have come, which may be none. Raises EOFError once the other end is gone.

        On a blocking socket, a message that has begun is read to its end. Otherwise a large one would arrive a buffer
        at a time between an engine's steps, and hold up the small ones behind it.
        """
        messages: list[Any] = []
        while True:
            try:
                data = self.socket.recv(_READ_BYTES, 0 if wait or self._incoming else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return messages
            except OSError:
                data = b""
            if not data and messages:  # The next call meets the end again.
                return messages
            if not data:
                raise EOFError
            self._incoming += data
            messages += self._take_whole_messages()
            if not self._incoming:
                return messages

    def _take_whole_messages(self) -> list[Any]:
        messages = []
        while len(self._incoming) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[_HEADER.size : end]))
            del self._incoming[:end]
        return messages
