"""uvicorn's HTTP connection, with limits for the times when it waits for the caller.

uvicorn alone waits for ever for a request's headers, keeps all of them however many come, and holds a reply in memory
for as long as its caller does not read it.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

PATIENCE = 10.0  # seconds, with a caller who has begun to send
KEEP_ALIVE = 75  # Load balancers reuse a connection for 60 s, and give a 502 if it closes under them.
PAUSED = 2.0  # A timer that is this late shows that the server was not running, so the caller is not to blame.
_MOST_HEADER_BYTES = 1 << 16

# The connections that wait for a request or for the rest of one, longest silent first, with what closes each.
Idle = dict["Connection", Callable[[], object]]


class Connection(HttpToolsProtocol):
    def __init__(self, server: uvicorn.Server, idle: Idle) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.parser = _Parser(self)
        self.closed = asyncio.Event()
        self._idle = idle
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # since the last read that brought a request further. Trailers are headers too.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._allow(PATIENCE)
        self._now_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._allow(None)
        self.closed.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self in self._idle:
            self._now_idle()
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers have more than {_MOST_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._allow(PATIENCE)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._allow(None)
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            if not self.cycle.response_complete:
                self._idle.pop(self, None)
            super().on_message_complete()

    def decline_upgrade(self, rest: bytes) -> None:
        """Java and curl offer HTTP/2. The parser skips such a body, so it gets the request anew without the offer."""
        if (method := self.parser.get_method()) == b"CONNECT":
            self.send_400_response("This is not a proxy.")
            return
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % pair for pair in self.headers if pair[0] != b"upgrade"]
        self.parser = _Parser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # No other request is queued behind it.
            self._allow(KEEP_ALIVE + 1)
            if not self.closed.is_set() and not self.transport.get_write_buffer_size():
                self._now_idle()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._allow(PATIENCE)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._allow(KEEP_ALIVE + 1 if self.cycle.response_complete else None)
        if self.cycle.response_complete:
            self._now_idle()

    def _now_idle(self) -> None:
        self._idle.pop(self, None)
        self._idle[self] = self.transport.abort

    def _allow(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds:
            due, unsent = self.loop.time() + seconds, self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(seconds, self._expire, due, unsent)

    def _expire(self, due: float, unsent_before: int) -> None:
        if self.loop.time() - due > PAUSED:
            self._allow(PATIENCE)
        elif 0 < self.transport.get_write_buffer_size() < unsent_before:  # It is still reading a large reply.
            self._allow(KEEP_ALIVE)
        else:
            self.transport.abort()


class _Parser(httptools.HttpRequestParser):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._connection = connection

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            self._connection.decline_upgrade(data[offer.args[0] :])
