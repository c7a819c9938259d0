"""Requests in, replies out. Nothing here knows which host it runs in."""

import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from safeserve.core.errors import Kind, RequestError
from safeserve.core.log import log
from safeserve.core.requests import Result
from safeserve.core.settings import Settings
from safeserve.hosts.metrics import Metrics
from safeserve.supervisor.ledger import Outcome
from safeserve.supervisor.supervisor import Supervisor
from safeserve.wire import encode
from safeserve.wire.decode import decode
from safeserve.wire.message import Incoming, Reply, Request

T = TypeVar("T")


class Service:
    def __init__(self, supervisor: Supervisor, settings: Settings, metrics: Metrics) -> None:
        """Returns once the model has answered, or raises StartError."""
        self._supervisor = supervisor
        self._settings = settings
        self._metrics = metrics
        self._labels = supervisor.wait_until_ready().labels
        self.requests = 0

    def handle(self, batch: list[Incoming], ids: list[str]) -> list[Reply]:
        """Never raises, since a host would fail the whole batch for it."""
        started = time.monotonic()
        requests = [_guarded(self._admit, incoming) for incoming in batch]
        jobs = [each.job() for each in requests if isinstance(each, Request) and not each.wants_status]
        outcomes = iter(self._supervisor.answer(jobs) if jobs else [])
        replies = []
        for request, request_id in zip(requests, ids, strict=True):
            if isinstance(request, RequestError):
                reply: Reply | RequestError = request
            elif request.wants_status:
                replies.append(encode.json_reply(self._supervisor.status() | {"requests": self.requests}))
                continue
            else:
                reply = _guarded(self._reply, request, next(outcomes))
            self.requests += 1
            self._metrics.count_request(reply.kind.label if isinstance(reply, RequestError) else "ok", started)
            if isinstance(reply, RequestError):
                level = log.error if reply.kind.status >= 500 else log.warning
                level(
                    "request %s failed with %d %s: %s", request_id, reply.kind.status, reply.kind.label, reply.message
                )
                reply = encode.error_reply(reply)
            replies.append(reply)
        return replies

    def _admit(self, incoming: Incoming) -> Request:
        request = decode(incoming, self._settings)
        encode.check_reply_can_fit(request, self._labels, self._settings.max_reply_bytes)
        return request

    def _reply(self, request: Request, outcome: Outcome) -> Reply:
        if isinstance(outcome, Result):
            self._metrics.count_result(outcome)
            return encode.encode(request, outcome.predictions, self._settings.max_reply_bytes)
        subject = "" if outcome.index is None else request.name(outcome.index) + " "
        raise RequestError(outcome.kind, subject + outcome.message, outcome.got)


def _guarded(step: Callable[..., T], *arguments: object) -> T | RequestError:
    try:
        return step(*arguments)
    except RequestError as error:
        return error.with_traceback(None)
    except Exception as error:
        # Only the place: the exception's own message may quote the request.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
        return RequestError(
            Kind.INTERNAL, f"safeserve failed with {type(error).__name__} at {place}. Please report it."
        )
