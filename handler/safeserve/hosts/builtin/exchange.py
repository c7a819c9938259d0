"""One HTTP request and its reply, as ASGI carries them."""

import string
import time
import uuid
from collections.abc import Callable, Mapping
from urllib.parse import quote

import anyio
from starlette.types import Receive, Scope, Send

from safeserve.core.errors import Kind, RequestError
from safeserve.core.log import log
from safeserve.hosts.builtin.connection import PATIENCE, PAUSED
from safeserve.hosts.builtin.model import ServedModel
from safeserve.wire.message import Reply, RouteRules

_LONGEST_ID = 200
_SLOWEST_UPLOAD = 50_000  # bytes a second
_LEFT = 499  # nginx's status for a caller who has left
_FRAMING = ("content-length", "transfer-encoding", "connection")  # no hook may set these


class CallerLeft(Exception):
    """There is nobody to answer."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, route: str, rules: RouteRules) -> None:
        """`route` is the pattern that its path matched."""
        self.began = time.monotonic()
        self.scope, self.route, self.rules = scope, route, rules
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self._id = (self.headers.get("x-request-id", "")[:_LONGEST_ID] or str(uuid.uuid4())).encode("latin-1")
        self.name = quote(self._id, safe=string.punctuation)  # one word in a log, whatever the caller wrote
        self.model: ServedModel | None = None  # once it is known
        self.version: str | None = None  # that answers
        self.trace_id: str | None = None
        self.status: int | None = None  # once the reply has begun
        self.receive, self.transmit = receive, send
        self._read = self._sent = 0  # bytes
        self._unread = "transfer-encoding" in self.headers or self.headers.get("content-length", "0") != "0"

    async def read(self, limit: int, count: Callable[[int, int], None] = lambda *_: None) -> bytearray:
        """The body. `count` is told the bytes that have arrived and those expected, and may refuse them by raising."""
        if (declared := int(self.headers.get("content-length", 0))) > limit:
            raise _too_large(f"{declared:,}", limit)
        count(0, declared)
        body, more, began = bytearray(), True, time.monotonic()
        while more:
            due = min(time.monotonic(), began + len(body) / _SLOWEST_UPLOAD) + PATIENCE
            with anyio.move_on_after(due - time.monotonic()) as waiting:
                message = await self.receive()
            if time.monotonic() - due > PAUSED:
                began = time.monotonic()
            elif waiting.cancelled_caught:
                problem = f"The body came too slowly, and was given up after {len(body):,} bytes."
                raise RequestError(Kind.TOO_SLOW, problem)
            if waiting.cancelled_caught:
                continue
            if message["type"] == "http.disconnect":
                raise CallerLeft
            body += message.get("body", b"")
            self._unread = more = message.get("more_body", False)
            self._read = len(body)
            if len(body) > limit:
                raise _too_large(f"more than {limit:,}", limit)
            count(len(body), max(len(body), declared))
        return body

    async def wait_for_departure(self) -> None:
        """After the body has been read."""
        await self.receive()

    async def send(self, reply: Reply, headers: Mapping[str, str] = {}) -> None:
        """A whole reply, or a stream's next part."""
        if self.status is None:
            self.status = reply.status
            await self.transmit(
                {"type": "http.response.start", "status": reply.status, "headers": self._head(reply, headers)}
            )
        self._sent += len(reply.body)
        closes = "close" in self.headers.get("connection", "").lower() or self.scope["http_version"] == "1.0"
        lingers = self._unread and closes and reply.status != Kind.TOO_SLOW.status
        await self.transmit({"type": "http.response.body", "body": reply.body, "more_body": reply.more or lingers})
        if lingers:  # Closing with a body unread would reset the connection, and the caller would not see the reply.
            with anyio.move_on_after(PATIENCE):
                while (await self.receive()).get("more_body"):
                    pass
            await self.transmit({"type": "http.response.body", "body": b""})

    def log(self) -> None:
        """One line of the access log. The path and the query are left out, since a caller may put any text there."""
        fields = {
            "request_id": self.name,
            "client": (self.scope.get("client") or ["-"])[0],
            "method": self.scope["method"],
            "route": self.route,
            "model": self.model and self.model.name,
            "model_version": self.version,
            "status": self.status or _LEFT,
            "request_bytes": self._read,
            "reply_bytes": self._sent,
            "milliseconds": round(1000 * (time.monotonic() - self.began), 1),
            "trace_id": self.trace_id,
        }
        log.info("access", extra={"fields": {name: value for name, value in fields.items() if value is not None}})

    def _head(self, reply: Reply, more: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
        headers = {
            name.lower(): value
            for name, value in {**more, **reply.for_sagemaker, **reply.headers}.items()
            if name.lower() not in _FRAMING
        }
        headers |= {"content-type": reply.content_type, "x-content-type-options": "nosniff"}
        if reply.warning:
            headers["x-safeserve-warning"] = reply.warning
        if reply.more:
            headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}  # so that no proxy holds it back
        else:
            headers["content-length"] = str(len(reply.body))
        if reply.status == Kind.TOO_SLOW.status:
            headers["connection"] = "close"
        encoded = [(name.encode(), value.encode("ascii", "replace")) for name, value in headers.items()]
        return [*encoded, (b"x-request-id", self._id)]


def _too_large(size: str, limit: int) -> RequestError:
    return RequestError(
        Kind.TOO_LARGE, f"The body has {size} bytes; the limit is {limit:,} (max_body_bytes). Split it."
    )
