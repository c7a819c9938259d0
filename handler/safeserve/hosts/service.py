"""Requests in, replies out. Nothing here knows which host it runs in."""

import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from safeserve.core.errors import Kind, RequestError
from safeserve.core.log import log
from safeserve.core.requests import Result, Token
from safeserve.core.settings import Settings
from safeserve.hosts.hooks import Hooks
from safeserve.hosts.metrics import ABANDONED, Metrics
from safeserve.supervisor.ledger import Outcome
from safeserve.supervisor.supervisor import Supervisor
from safeserve.wire import encode, generated, profiles
from safeserve.wire.decode import decode
from safeserve.wire.message import EVENTS, Incoming, Reply, Request

T = TypeVar("T")


@dataclass
class _Call:
    request: Request
    number: int
    accept: str
    profile: str
    started: float
    sent: int | None  # a stream's tokens so far


class Service:
    """Requests are known by the host's ids. No method raises, since a host would fail a whole batch for it."""

    def __init__(self, supervisor: Supervisor, settings: Settings, metrics: Metrics, hooks: Hooks) -> None:
        """Returns once the model has answered, or raises StartError."""
        self._supervisor = supervisor
        self._settings = settings
        self._metrics = metrics
        self._hooks = hooks
        self._traits = supervisor.wait_until_ready()
        self.generates = self._traits.budgets is not None
        self._calls: dict[str, _Call] = {}
        self._requests = 0

    def holds(self, request_id: str) -> bool:
        return request_id in self._calls

    def keep_only(self, ids: Collection[str]) -> None:
        """Stops work on the requests whose callers have left."""
        for request_id in self._calls.keys() - ids:
            call = self._calls.pop(request_id)
            self._supervisor.cancel(call.number)
            self._count(ABANDONED, call.started)

    def open(self, batch: dict[str, Incoming]) -> dict[str, Reply]:
        """Returns the replies that need no model. The others come from `collect`."""
        started, replies, admitted = time.monotonic(), {}, {}
        for request_id, incoming in batch.items():
            request = _guarded(self._admit, incoming)
            if isinstance(request, RequestError):
                replies[request_id] = encode.error_reply(
                    self._failed(request_id, request, started), self._profile(incoming)
                )
            elif request.wants_status:
                replies[request_id] = encode.json_reply(self._supervisor.status() | {"requests": self._requests})
            else:
                admitted[request_id] = request
        numbers = self._supervisor.submit([request.job() for request in admitted.values()]) if admitted else []
        for (request_id, request), number in zip(admitted.items(), numbers, strict=True):
            accept = batch[request_id].headers.get("accept", "")
            self._calls[request_id] = _Call(
                request,
                number,
                accept,
                self._profile(batch[request_id]),
                started,
                0 if request.reply_type == EVENTS else None,
            )
        return replies

    def collect(self, seconds: float | None) -> dict[str, Reply]:
        """Waits this long for a reply, or for a stream's next part."""
        wanted = {call.number: call.sent for call in self._calls.values()}
        news = self._supervisor.collect(wanted, seconds) if wanted else {}
        replies = {}
        for request_id, call in [each for each in self._calls.items() if each[1].number in news]:
            reply = _guarded(self._reply, request_id, call, news[call.number])
            if isinstance(reply, RequestError):
                self._supervisor.cancel(call.number)
                self._failed(request_id, reply, call.started)
                reply = generated.error_event(reply) if call.sent else encode.error_reply(reply, call.profile)
            elif not reply.more:
                self._count("ok", call.started)
            if not reply.more:
                del self._calls[request_id]
            replies[request_id] = reply
        return replies

    def _admit(self, incoming: Incoming) -> Request:
        request = decode(self._hooks.before(incoming), self._settings, self._traits.task)
        if not self.generates:
            encode.check_reply_can_fit(
                request, self._traits.labels, self._settings.max_reply_bytes, self._traits.dimensions
            )
        return request

    def _profile(self, incoming: Incoming) -> str:
        profile = _guarded(profiles.of, incoming.headers, self._settings)
        return profile if isinstance(profile, str) else profiles.PIPELINE

    def _reply(self, request_id: str, call: _Call, news: Outcome | list[Token]) -> Reply:
        request, limit = call.request, self._settings.max_reply_bytes
        if isinstance(news, RequestError):
            subject = "" if news.index is None else request.name(news.index) + " "
            raise RequestError(news.kind, subject + news.message, news.got)
        if not isinstance(news, Result):
            seen, call.sent = call.sent or 0, (call.sent or 0) + len(news)
            return generated.events(request.records[0], news, seen, None, request_id)
        self._metrics.count_result(news)
        if call.sent is not None:
            [done] = news.predictions
            return generated.events(request.records[0], done.tokens[call.sent :], call.sent, done, request_id)
        if self.generates:
            reply = generated.reply(request, news.predictions, request_id, limit)
        else:
            reply = encode.encode(request, news.predictions, limit)
        return self._hooks.after(reply, call.accept, limit)

    def _failed(self, request_id: str, error: RequestError, started: float) -> RequestError:
        self._count(error.kind.label, started)
        level = log.error if error.kind.status >= 500 else log.warning
        level("request %s failed with %d %s: %s", request_id, error.kind.status, error.kind.label, error.message)
        return error

    def _count(self, outcome: str, started: float) -> None:
        self._requests += 1
        self._metrics.count_request(outcome, started)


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
