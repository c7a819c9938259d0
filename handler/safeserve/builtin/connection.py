"""uvicorn's HTTP connection, with limits for the times when it waits for the caller.

uvicorn alone waits for ever for a request's headers, keeps all of them however many come, and holds a reply in memory
for as long as its caller does not read it.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

PATIENCE = 10.0  # seconds, with a caller who has begun to send
KEEP_ALIVE = 75  # Load balancers reuse a connection for 60 s, and give a 502 if it closes under them.
_MOST_HEADER_BYTES = 1 << 16


class Connection(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # so far, while headers are coming

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._allow(PATIENCE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._allow(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self.send_400_response(f"The headers have more than {_MOST_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0
        self._allow(PATIENCE)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._allow(None)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # No other request is queued behind it.
            self._allow(KEEP_ALIVE + 1)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._allow(PATIENCE)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._allow(KEEP_ALIVE + 1 if self.cycle.response_complete else None)

    def _allow(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._timer = self.loop.call_later(seconds, self._expire, self.transport.get_write_buffer_size())

    def _expire(self, unsent_before: int) -> None:
        if 0 < self.transport.get_write_buffer_size() < unsent_before:  # It is still reading a large reply.
            self._allow(KEEP_ALIVE)
        else:
            self.transport.abort()
