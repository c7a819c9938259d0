"""Closed-loop clients against a URL or a SageMaker endpoint."""

import contextlib
import http.client
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from safeserve.core.errors import FatalError
from safeserve.wire.message import JSON

TIMEOUT = 70  # SageMaker gives up after 60 s
_PAUSE_AFTER_ERROR = 0.05

Send = Callable[[bytes], str | None]  # returns what went wrong


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    latencies: list[float]  # of the requests that succeeded, sorted, in ms
    errors: Counter[str]

    @property
    def error_rate(self) -> float:
        return self.errors.total() / max(1, self.errors.total() + len(self.latencies))

    def percentile(self, share: float) -> float | None:
        return round(self.latencies[math.ceil(share * len(self.latencies)) - 1], 1) if self.latencies else None

    def summary(self) -> dict[str, Any]:
        return {
            "requests": len(self.latencies) + self.errors.total(),
            "per_second": round(len(self.latencies) / self.seconds, 1),
            **{
                f"{name}_ms": self.percentile(share)
                for name, share in (("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1))
            },
            "error_rate": round(self.error_rate, 6),
            "errors": dict(self.errors.most_common()),
        }

    def breaches(self, most_errors: float, most_p99: float | None) -> list[str]:
        found = []
        if self.error_rate > most_errors or not self.latencies:
            found.append(f"{self.error_rate:.1%} of the requests failed, and {most_errors:.1%} may")
        if most_p99 is not None and (p99 := self.percentile(0.99) or 0) > most_p99:
            found.append(f"p99 is {p99:g} ms, and the limit is {most_p99:g}")
        return found


def to_url(url: str, headers: dict[str, str]) -> Send:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError as error:
        raise FatalError(f"{url} is not a URL: {error}.") from None
    path = parts.path if parts.path.strip("/") else "/invocations"
    if parts.query:
        path += f"?{parts.query}"
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    own = threading.local()

    def send(body: bytes) -> str | None:
        try:
            if not hasattr(own, "connection"):
                own.connection = connect(host, port, timeout=TIMEOUT)
            own.connection.request("POST", path, body, {"content-type": JSON} | headers)
            reply = own.connection.getresponse()
            reply.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            with contextlib.suppress(AttributeError):
                own.connection.close()
            return type(error).__name__
        return None if reply.status == 200 else f"HTTP {reply.status}"

    return send


def to_endpoint(
    session: Any, name: str, clients: int, content_type: str = JSON, target: Mapping[str, str] = {}
) -> Send:
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    # A retry would hide the very errors that we count.
    config = Config(max_pool_connections=clients, read_timeout=TIMEOUT, retries={"total_max_attempts": 1})
    runtime = session.client("sagemaker-runtime", config=config)

    def send(body: bytes) -> str | None:
        try:
            runtime.invoke_endpoint(EndpointName=name, Body=body, ContentType=content_type, **target)["Body"].read()
        except ClientError as error:
            status = error.response.get("OriginalStatusCode")
            return f"HTTP {status}" if status else error.response["Error"]["Code"]
        except BotoCoreError as error:
            return type(error).__name__
        return None

    return send


def run(send: Send, bodies: list[bytes], clients: int, seconds: float, requests: int | None = None) -> LoadResult:
    """Ends at whichever limit comes first."""
    turns, stop, started = itertools.count(), threading.Event(), time.perf_counter()
    results: list[float | str] = []

    def client() -> None:
        while not stop.is_set() and (turn := next(turns)) < (requests or math.inf):
            if (began := time.perf_counter()) - started > seconds and turn:
                return
            error = send(bodies[turn % len(bodies)])
            results.append(error or 1000 * (time.perf_counter() - began))
            if error:
                time.sleep(_PAUSE_AFTER_ERROR)

    threads = [threading.Thread(target=client, daemon=True) for _ in range(clients)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        stop.set()
    errors = Counter(each for each in results if isinstance(each, str))
    return LoadResult(
        time.perf_counter() - started, sorted(each for each in results if isinstance(each, float)), errors
    )
