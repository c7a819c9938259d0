"""Who may call: those with the key, and no web page but the server's own and those of --cors-origin."""

import base64
import contextlib
import hashlib
import hmac
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.hosts.address import Address
from safeserve.hosts.builtin.exchange import Exchange
from safeserve.hosts.builtin.options import Options

_LOOPBACK_NAMES = ("localhost", "*.localhost", "127.0.0.1", "[::1]", "0.0.0.0", "host.docker.internal")
_SHOWN_HEADERS = ("Retry-After", "X-Request-Id", "X-Safeserve-Model", "X-Safeserve-Warning")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def digest_of(key: str | None) -> bytes | None:
    """Only this is kept, or sent to another machine."""
    if key is None:
        return None
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise FatalError("The API key must not be empty, and may hold only ASCII letters, digits and punctuation.")
    return hashlib.sha256(key.encode()).digest()


def origins(given: Iterable[str]) -> tuple[str, ...]:
    """As a browser writes them."""
    found = []
    for each in given:
        if not (parts := re.fullmatch(r"([a-z][a-z-]*)://([^/*,\s]+)/?|\*", each.strip().lower())):
            raise FatalError(f"--cors-origin must be * or like https://app.example.com, with no path; got {each!r}.")
        found.append(f"{parts[1]}://{parts[2].removesuffix(_USUAL_PORTS.get(parts[1], ''))}" if parts[1] else "*")
    return tuple(found)


def host_names(given: Iterable[str]) -> tuple[str, ...]:
    """Without their ports, which are not compared."""
    found = []
    for each in given:
        if not (parts := re.fullmatch(r"(\*|(?:\*\.)?[\w.-]+|\[[\da-f:]+\])(?::\d+)?", each.strip().lower())):
            raise FatalError(f"--allowed-host must be like models.example.com, *.example.com or *; got {each!r}.")
        found.append(parts[1])
    return tuple(found)


def with_cors(app: ASGIApp, options: Options) -> ASGIApp:
    if not options.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=options.cors_origins,
        allow_methods=["GET", "POST", "PUT"],
        allow_headers=["*"],
        expose_headers=_SHOWN_HEADERS,
        allow_private_network=True,
    )


class Guard:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._hosts = TrustedHostMiddleware(_mark, [*_LOOPBACK_NAMES, *options.allowed_hosts], www_redirect=False)

    async def check(self, exchange: Exchange) -> None:
        """Raises RequestError."""
        options, headers = self._options, exchange.headers
        own_address = (exchange.scope.get("server") or [""])[0]
        loopback = Address(own_address, 0).is_loopback if options.loopback is None else options.loopback
        # Any page that is open in a browser on this machine can reach it, also under a name of the page's own.
        is_open_to_pages = loopback and not options.key_digest
        if (is_open_to_pages or options.allowed_hosts) and not await self._knows_host(exchange, own_address):
            message = "This server does not answer to that Host. Add the name with --allowed-host."
            raise RequestError(Kind.FORBIDDEN, message, headers["host"])
        scheme, _, value = headers.get("authorization", "").partition(" ")
        if options.key_digest and not hmac.compare_digest(_digest_in(scheme, value), options.key_digest):
            raise RequestError(Kind.UNAUTHORIZED, "The key is missing or wrong. Send 'Authorization: Bearer KEY'.")
        # A browser adds the password that it has been given to the requests of other pages too.
        is_signed_in = options.key_digest and scheme.lower() == "basic"
        if (is_open_to_pages or is_signed_in) and not self._knows_origin(exchange):
            message = "This server takes no requests from that page. Add its origin with --cors-origin."
            raise RequestError(Kind.FORBIDDEN, message, headers.get("origin"))

    async def _knows_host(self, exchange: Exchange, own_address: str) -> bool:
        """The middleware is only asked, so that a refusal is logged, counted and worded like any other."""
        if "host" not in exchange.headers or exchange.headers["host"].partition(":")[0] == own_address:
            return True
        asked = {"type": "http", "headers": exchange.scope["headers"]}
        await self._hosts(asked, exchange.receive, _discard)
        return "passed" in asked

    def _knows_origin(self, exchange: Exchange) -> bool:
        origin, allowed = exchange.headers.get("origin"), self._options.cors_origins
        if origin in allowed or "*" in allowed:
            return True
        if exchange.headers.get("sec-fetch-site") == "same-origin":  # A proxy may have rewritten the Host.
            return True
        if origin is None:  # Another page's <img> sends none, and could make us load a model.
            return exchange.headers.get("sec-fetch-mode") != "no-cors"
        with contextlib.suppress(ValueError):
            return urlsplit(origin).netloc == exchange.headers.get("host")
        return False


def _digest_in(scheme: str, value: str) -> bytes:
    """Of a bearer token, or of the password of basic authentication, which is all that a browser can send."""
    given = (value.strip() if scheme.lower() == "bearer" else scheme).encode("latin-1")  # LlamaIndex sends it bare.
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            given = base64.b64decode(value).partition(b":")[2]
    return hashlib.sha256(given).digest()


async def _mark(scope: Scope, _: Receive, __: Send) -> None:
    scope["passed"] = True


async def _discard(_: Message) -> None:
    pass
