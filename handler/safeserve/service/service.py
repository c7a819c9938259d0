"""Requests in, replies out. Nothing here knows which host it runs in."""

import threading
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from safeserve.core import task_names
from safeserve.core.errors import FatalError, Kind, Refusal, RequestError, Stopping
from safeserve.core.jobs import Completion, GeneratedToken, Result, expect_all
from safeserve.core.log import log
from safeserve.core.options import TokenizeOptions
from safeserve.core.settings import Settings
from safeserve.service.admission import OVERLOADED, Admission
from safeserve.service.hooks import Hooks
from safeserve.service.metrics import ABANDONED, Metrics
from safeserve.supervisor.ledger import Outcome
from safeserve.supervisor.supervisor import Status, Supervisor
from safeserve.wire import render
from safeserve.wire.dialects import tgi
from safeserve.wire.message import EVENTS, Envelope, Incoming, Reply, Request
from safeserve.wire.params import defaults
from safeserve.wire.parse import parse_request

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class _Call:
    request: Request
    number: int
    name: str  # for the log and the reply
    incoming: Incoming  # without its body
    started: float
    sent: int | None  # a stream's tokens so far
    envelope: Envelope


@dataclass
class _InLine:
    """A request for hooks that take one at a time."""

    incoming: Incoming
    name: str
    started: float
    on_news: Callable[[], None] | None


class Service:
    """Requests are known by the host's ids. No method raises, since a host would fail a whole batch for it.

    Several threads may use it at once, each for requests of its own.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        settings: Settings,
        metrics: Metrics,
        hooks: Hooks,
        add_to_status: Callable[[Status], Status] = lambda status: status,
        busy_status: int = 503,
        log_failures: bool = True,
        files_version: str | None = None,
    ) -> None:
        """Returns once the model has answered, or raises FatalError. `files_version` is of files that served before."""
        self._supervisor = supervisor
        self._settings = settings
        self._metrics = metrics
        self._hooks = hooks
        self._add_to_status = add_to_status
        self._busy_status = busy_status
        self._log_failures = log_failures
        self.info = supervisor.wait_until_ready()
        if files_version not in (None, supervisor.files_version):
            raise FatalError("The model's files have changed since it was proven. Restart the server to serve them.")
        self._check_own_parameters()
        self.generates = self.info.budgets is not None
        self.model_version = str(supervisor.model_version)
        self.admission = Admission(settings, self.info.max_tokens, self.generates)
        self._admitting = threading.Lock()
        self._calls: dict[str, _Call] = {}
        self._line: dict[str, _InLine] = {}  # It is the first one's turn, until that has its reply.

    def _check_own_parameters(self) -> None:
        info = self.info
        ranks = task_names.RANKING in (info.task, *info.also)
        settings = defaults.without_ranking(self._settings) if ranks else self._settings
        defaults.check(settings, info.task, info.sparse, info.prompts, info.calibration)
        if info.trial and (job := defaults.trial(settings, info.task, info.sparse, info.trial)):
            [number] = self._supervisor.submit([job], None)
            outcome = self._supervisor.collect({number: None}, None)[number]
            if isinstance(outcome, RequestError) and outcome.kind in (Kind.INVALID_PARAMETER, Kind.NOT_SUPPORTED):
                raise defaults.refusal(outcome)

    def holds(self, request_id: str) -> bool:
        return request_id in self._calls or request_id in self._line

    def keep_only(self, ids: Collection[str]) -> None:
        """The host has dropped the others, because their callers have left."""
        for request_id in {*self._calls, *self._line}.difference(ids):
            self.abandon(request_id)

    def drop(self, request_id: str) -> None:
        """Stops work on a request. The host counts and logs it."""
        if (call := self._calls.get(request_id)) and not call.sent:
            with self._admitting:
                self.admission.note_departure(request_id, time.monotonic())
        if call := self._close(request_id):
            self._supervisor.cancel(call.number)

    def abandon(self, request_id: str) -> Reply:
        """For a request whose caller has left. The reply is for a host that has to be given one."""
        held = self._calls.get(request_id) or self._line[request_id]
        self.drop(request_id)
        self._metrics.count_request(ABANDONED, held.started)
        log_departure(held.name, held.started)
        return self._error_reply(
            held.incoming, Refusal("The request was dropped, because its connection had closed.", 1)
        )

    def refuse_the_rest(self) -> None:
        """Any thread may call this. The replies come from `collect`."""
        self._supervisor.fail_all(Stopping("The server stopped before the request was finished.", 1))

    def open(self, batch: dict[str, Incoming], on_news: Callable[[], None] | None = None) -> dict[str, Reply]:
        """Returns the replies that need no model. The others come from `collect`, and `on_news` says when."""
        started, replies, at_once = time.monotonic(), {}, {}
        for request_id, incoming in batch.items():
            if not (self._hooks.one_at_a_time and self._hooks.apply_to(incoming)):
                at_once[request_id] = incoming
                continue
            waiting = _InLine(incoming, incoming.name or request_id, started, on_news)
            if error := _guarded(self._join_line, request_id, waiting):
                replies[request_id] = self._error_reply(incoming, self._failed(waiting.name, error, started))
        return replies | self._begin(at_once, on_news, started) | self._take_turns(batch)

    def _join_line(self, request_id: str, waiting: _InLine) -> None:
        with self._admitting:
            self.admission.admit(request_id, waiting.incoming.size, 0, None, waiting.started)
            self._line[request_id] = waiting

    def _take_turns(self, own: Collection[str]) -> dict[str, Reply]:
        """Begins the first request in line, if it is the caller's own. Returns the replies that need no model."""
        replies: dict[str, Reply] = {}
        while True:
            with self._admitting:
                request_id = next(iter(self._line), None)
                if request_id is None or request_id not in own or request_id in self._calls:
                    return replies
                first = self._line[request_id]
            replies |= self._begin({request_id: first.incoming}, first.on_news, first.started)
            if request_id not in self._calls:
                self._close(request_id)
            elif self._calls[request_id].sent is not None:  # A stream does not pass through output_fn.
                self._leave_line(request_id)

    def _leave_line(self, request_id: str) -> None:
        with self._admitting:
            following = self._line.pop(request_id, None) and next(iter(self._line.values()), None)
        if following and following.on_news:
            following.on_news()

    def _begin(
        self, batch: dict[str, Incoming], on_news: Callable[[], None] | None, started: float
    ) -> dict[str, Reply]:
        replies, admitted = {}, {}
        for request_id, incoming in batch.items():
            request = _guarded(self._admit, request_id, incoming, started)
            if isinstance(request, RequestError):
                error = self._failed(incoming.name or request_id, request, started)
                replies[request_id] = self._error_reply(incoming, error)
            elif request.wants_status:
                status = self._add_to_status(self._supervisor.status())
                replies[request_id] = render.json_reply(status | {"requests": self._metrics.requests})
            else:
                admitted[request_id] = request
        self._refuse_the_hopeless()
        jobs = [request.job() for request in admitted.values()]
        numbers = self._supervisor.submit(jobs, on_news) if jobs else []
        for (request_id, request), number in zip(admitted.items(), numbers, strict=True):
            incoming = batch[request_id]._replace(parts={}, value=None)
            sent = 0 if request.reply_type == EVENTS else None
            name = incoming.name or request_id
            self._calls[request_id] = _Call(
                request, number, name, incoming, started, sent, Envelope(name, self.model_version)
            )
        return replies

    def _refuse_the_hopeless(self) -> None:
        with self._admitting:
            calls = list(map(self._calls.get, self.admission.take_the_hopeless()))
        if numbers := [call.number for call in calls if call and not call.sent]:
            self._supervisor.fail(numbers, Refusal(OVERLOADED, 1))

    def collect(self, seconds: float | None, only: str | None = None) -> dict[str, Reply]:
        """Waits this long for a reply, or for a stream's next part: to any request, or `only` to one."""
        replies = self._take_turns(set(self._line) if only is None else [only])
        calls = dict(self._calls) if only is None else {only: self._calls[only]} if only in self._calls else {}
        wanted = {call.number: call.sent for call in calls.values()}
        news = self._supervisor.collect(wanted, 0 if replies else seconds) if wanted else {}
        for request_id, call in [each for each in calls.items() if each[1].number in news]:
            reply = _guarded(self._reply, call, news[call.number])
            if isinstance(reply, RequestError):
                self._close(request_id)
                self._supervisor.cancel(call.number)
                reply = self._error_reply(call.incoming, self._failed(call.name, reply, call.started))
                reply = tgi.error_event(reply) if call.sent else reply
            elif not reply.more:
                result = news[call.number]
                self._close(request_id, result if isinstance(result, Result) else None)
                self._metrics.count_request("ok", call.started)
            replies[request_id] = reply
        return replies

    def _close(self, request_id: str, result: Result | None = None) -> _Call | None:
        with self._admitting:
            self.admission.release(request_id, time.monotonic(), result)
        self._leave_line(request_id)
        return self._calls.pop(request_id, None)

    def _admit(self, request_id: str, incoming: Incoming, started: float) -> Request:
        in_line, limit = request_id in self._line, self._settings.request_timeout
        if in_line and self.admission.out_of_time(time.monotonic()):
            raise Stopping("The server stopped before the request was begun.", 1)
        if in_line and time.monotonic() - started > limit:
            raise RequestError(Kind.TIMEOUT, "The request's turn at the hooks did not come in time (request_timeout).")
        if (size := incoming.size) <= self._settings.max_body_bytes and not in_line:  # A larger one would never fit.
            with self._admitting:
                self.admission.check_bytes(size, self._supervisor.speed, time.monotonic())
        request = parse_request(self._hooks.before(incoming), self._settings, self.info.task, self.info.sparse)
        if request.wants_status:
            return request
        if not self.generates:
            render.check_reply_can_fit(request, self.info.labels, self._settings.max_reply_bytes, self.info.dimensions)
        if not in_line:  # Such a one was admitted when it joined the line.
            work = self.admission.estimate_work(request)
            speed, pace = self._supervisor.speed, self._supervisor.pace
            with self._admitting:
                self.admission.admit(
                    request_id, size, work, speed, time.monotonic(), pace, request.reply_type == EVENTS
                )
        return request

    def _error_reply(self, incoming: Incoming, error: RequestError) -> Reply:
        return render.error_for_caller(error, incoming.headers, incoming.rules, self._settings, self._busy_status)

    def _reply(self, call: _Call, news: Outcome | list[GeneratedToken]) -> Reply:
        request, limit = call.request, self._settings.max_reply_bytes
        if isinstance(news, RequestError):
            if news.index is None:
                raise news
            raise RequestError(news.kind, f"{request.name(news.index)} {news.message}", news.got)
        if not isinstance(news, Result):
            seen, call.sent = call.sent or 0, (call.sent or 0) + len(news)
            return tgi.events(request.records[0], news, seen, None, call.envelope)
        if request.records and isinstance(request.records[0].options, TokenizeOptions):
            return render.encoder_reply(request, news.predictions, limit)
        self._metrics.count_result(news, request.classified(news.predictions))
        if call.sent is not None:
            [done] = expect_all(Completion, news.predictions)
            return tgi.events(request.records[0], done.tokens[call.sent :], call.sent, done, call.envelope)
        if self.generates:
            reply = tgi.reply(request, expect_all(Completion, news.predictions), call.envelope, limit)
        else:
            reply = render.encoder_reply(request, news.predictions, limit)
        reply = reply._replace(warning=f"{request.skipped.warning} {reply.warning}".strip())
        return self._hooks.after(reply, call.incoming.accept, call.incoming.context, limit)

    def _failed(self, name: str, error: RequestError, started: float) -> RequestError:
        self._metrics.count_request(error.kind.label, started)
        if self._log_failures:
            log_failure(name, error, self._busy_status)
        return error


def log_departure(name: str, started: float) -> None:
    message, keys = "request %s was dropped after %.1f s: its caller has left", {"request_id": name}
    log.warning(message, name, time.monotonic() - started, extra={"keys": keys})


def log_failure(name: str, error: RequestError, busy_status: int) -> None:
    level = log.error if error.kind.status >= 500 and error.kind is not Kind.OVERLOADED else log.warning
    keys = {"request_id": name, "status": error.status(busy_status), "type": error.kind.label}
    level("request %s failed with %d %s: %s", *keys.values(), error.message, extra={"keys": keys})


def _guarded(step: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T | RequestError:
    try:
        return step(*arguments, **keywords)
    except Exception as error:
        return as_request_error(error)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error.with_traceback(None)
    # Only the place: the exception's own message may quote the request.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return RequestError(Kind.INTERNAL, f"safeserve failed with {type(error).__name__} at {place}. Please report it.")
