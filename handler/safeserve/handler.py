"""The handler. A manifest names it as `safeserve.handler:handle`."""

from typing import Any

from safeserve.hosts.jvm.worker import Worker

_worker: Worker | None = None


def handle(data: list[dict[str, Any]] | None, context: Any) -> list[bytes] | None:
    """The host calls this once with no data to load the model, then with each batch of requests."""
    global _worker
    if _worker is None:
        _worker = Worker(context)
    return None if data is None else _worker.handle(data, context)
