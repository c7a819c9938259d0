"""One HTTP request and its reply, as ASGI carries them."""

import base64
import contextlib
import hmac
import string
import time
import uuid
from collections.abc import Callable, Mapping
from urllib.parse import quote

import anyio
from starlette.types import Receive, Scope, Send

from safeserve.builtin.connection import PATIENCE
from safeserve.builtin.model import Model
from safeserve.core.errors import Kind, RequestError
from safeserve.wire.message import Reply

_LONGEST_ID = 200
_SLOWEST_UPLOAD = 50_000  # bytes a second
_UNCOUNTED_BYTES = 1 << 16  # uvicorn reads this much of a body unasked
_FRAMING = ("content-length", "transfer-encoding", "connection")  # no hook may set these


class CallerLeft(Exception):
    """There is nobody to answer."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.began = time.monotonic()
        self.scope = scope
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self._id = (self.headers.get("x-request-id", "")[:_LONGEST_ID] or str(uuid.uuid4())).encode("latin-1")
        self.name = quote(self._id, safe=string.punctuation)  # one word in a log, whatever the caller wrote
        self.model: Model | None = None  # once it is known
        self.replying = False
        self._receive, self._send = receive, send

    def has_key(self, key: bytes) -> bool:
        """As a bearer token, or as the password of basic authentication, which is all that a browser can send."""
        scheme, _, value = self.headers.get("authorization", "").partition(" ")
        given = (value.strip() if scheme.lower() == "bearer" else scheme).encode("latin-1")  # LlamaIndex sends it bare.
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                given = base64.b64decode(value).partition(b":")[2]
        return hmac.compare_digest(given, key)

    async def read(self, limit: int, reserve: Callable[[int], None]) -> bytearray:
        """The body. `reserve` is told its size before it is read, and may refuse it by raising."""
        reserved = "content-length" in self.headers
        if reserved:
            if (size := int(self.headers["content-length"])) > limit:
                raise _too_large(f"{size:,}", limit)
            reserve(size)
        body, more, began = bytearray(), True, time.monotonic()
        while more:
            allowed = min(PATIENCE, began + PATIENCE + len(body) / _SLOWEST_UPLOAD - time.monotonic())
            with anyio.move_on_after(allowed) as waiting:
                message = await self._receive()
            if waiting.cancelled_caught:
                raise RequestError(
                    Kind.TOO_SLOW, f"The body came too slowly, and was given up after {len(body):,} bytes."
                )
            if message["type"] == "http.disconnect":
                raise CallerLeft
            body += message["body"]
            more = message["more_body"]
            if len(body) > limit:
                raise _too_large(f"more than {limit:,}", limit)
            if not reserved and len(body) > _UNCOUNTED_BYTES:  # It comes in chunks, and may grow to any size.
                reserve(limit)
                reserved = True
        return body

    async def wait_for_departure(self) -> None:
        """After the body has been read."""
        await self._receive()

    async def send(self, reply: Reply, headers: Mapping[str, str] = {}) -> None:
        """A whole reply, or a stream's next part."""
        if not self.replying:
            self.replying = True
            await self._send(
                {"type": "http.response.start", "status": reply.status, "headers": self._head(reply, headers)}
            )
        await self._send({"type": "http.response.body", "body": reply.body, "more_body": reply.more})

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
