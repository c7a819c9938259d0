"""Accepts connections, and no more of them than leave descriptors for the engines."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

from safeserve.hosts.address import Address
from safeserve.hosts.builtin.connection import PATIENCE, Connection, Idle

_AT_ONCE = 32
_PAUSE = 0.05


def _open(address: Address) -> socket.socket:
    both = address.host == "::" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    listening = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    listening.setblocking(False)
    return listening


class Listener:
    """At the limit, a new connection replaces the one whose caller has been silent for the longest."""

    def __init__(
        self,
        addresses: list[Address],
        make: Callable[[Idle], Connection],
        most: Callable[[], int],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._sockets = list(map(_open, addresses))
        self._make, self._most, self._tls = make, most, tls
        self._loop = asyncio.get_running_loop()
        self._idle: Idle = {}
        self._serving: set[asyncio.Task[None]] = set()
        for each in self._sockets:
            self._listen(each)

    def close(self) -> None:
        for each in self._sockets:
            self._loop.remove_reader(each.fileno())
            each.close()

    def _listen(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        excess = len(self._serving) + 1 - self._most()
        if excess > 0 and self._idle:
            self._idle.pop(next(iter(self._idle)))()  # Its descriptor is free by a later turn of the loop.
            return
        for _ in range(min(_AT_ONCE, 1 - excess)):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # no descriptor, or no memory
                break
            self._serving.add(task := self._loop.create_task(self._serve(accepted)))
            task.add_done_callback(self._serving.discard)
        else:
            if excess <= 0:
                return
        self._loop.remove_reader(listening.fileno())
        self._loop.call_later(_PAUSE, self._listen, listening)

    async def _serve(self, accepted: socket.socket) -> None:
        connection, task = self._make(self._idle), asyncio.current_task()
        assert task
        self._idle[connection] = task.cancel  # A caller may never begin its TLS handshake.
        with contextlib.suppress(OSError):
            try:
                await self._loop.connect_accepted_socket(
                    lambda: connection, accepted, ssl=self._tls, ssl_handshake_timeout=PATIENCE if self._tls else None
                )
                await connection.closed.wait()
            finally:
                self._idle.pop(connection, None)
