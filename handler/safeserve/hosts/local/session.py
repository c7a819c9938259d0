"""One model's supervisor and service, owned by the calling process."""

import contextlib
import itertools
import json
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from safeserve.archives.source import Source
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.log import log
from safeserve.hosts.local.stand_in import StandIn
from safeserve.ipc.messages import ModelSpec
from safeserve.service import snapshot
from safeserve.service.hooks import Hooks, hook_files
from safeserve.service.metrics import Metrics
from safeserve.service.service import Service
from safeserve.supervisor.supervisor import Status, Supervisor
from safeserve.wire.message import Incoming, Part, Reply, RouteRules

T = TypeVar("T")
_PUNCTUATION = 3  # bytes around a value
_KINDS = {kind.label: kind for kind in Kind}


class Session:
    """Any thread may send requests."""

    def __init__(self, source: Source, flags: Mapping[str, str], defaults: Mapping[str, Any] = {}) -> None:
        """Returns once the model has answered. `defaults` are for the settings that nobody has set."""
        checkpoint, root = source.checkpoint, source.checkpoint.root
        self.settings = checkpoint.settings_to_serve(flags, defaults)
        for hooks in hook_files(checkpoint.code)[:1]:
            log.warning("the hooks in %s are not applied, because they are for the bodies of a model server", hooks)
        self._owner, self._numbers, self._metrics = os.getpid(), itertools.count(), Metrics()
        self._changed, self._users, self._closed = threading.Condition(), 0, False
        with contextlib.ExitStack() as stack:
            if not source.fixed:  # A notebook may train and save again while this one is loaded.
                root, _ = snapshot.private_copy(checkpoint, stack)
            self._supervisor = Supervisor(ModelSpec(root.resolve(), self.settings, version=checkpoint.version))
            stack.callback(self._supervisor.close)
            try:
                self._service = Service(self._supervisor, self.settings, self._metrics, Hooks(None), log_failures=False)
            except FatalError as error:
                raise FatalError(str(error).replace(str(root.resolve()), str(checkpoint.root))) from None
            self._stand_in = stack.enter_context(contextlib.closing(StandIn()))
            self._resources = stack.pop_all()
        self.info = self._service.info
        self.model_version = self._service.model_version
        self.identity = self._supervisor.identity

    def send(self, incoming: Incoming) -> Reply:
        news: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False: the caller has been interrupted
        try:
            return self._shielded(lambda: self._converse(incoming, news))
        finally:
            news.put(False)

    def _converse(self, incoming: Incoming, news: queue.SimpleQueue[bool]) -> Reply:
        name = str(next(self._numbers))
        replies = self._service.open({name: incoming._replace(can_stream=False)}, lambda: news.put(True))
        while not replies:
            if not news.get():
                self._service.drop(name)
                raise FatalError("The caller was interrupted.")
            replies = self._service.collect(0, name)
        return replies[name]

    def _shielded(self, work: Callable[[], T]) -> T:
        """A signal's exception can strike the main thread between any two steps, so another thread does its work."""
        if os.getpid() != self._owner:
            raise FatalError("The model was loaded before a fork, which its threads did not survive. Load it after.")

        def in_use() -> T:
            with self._in_use():
                return work()

        return self._stand_in.call(in_use) if threading.current_thread() is threading.main_thread() else in_use()

    def ask(self, body: dict[str, Any], rules: RouteRules) -> Any:
        """The reply's value, or with JSON Lines, a list of those. Raises RequestError in place of an error's reply."""
        try:
            value, size = _plain(body)
        except RecursionError:
            raise RequestError(Kind.INVALID_INPUT, "The request is nested too deeply, or holds itself.") from None
        reply = self.send(
            Incoming({"body": Part(b"")}, {}, value=value, rules=rules, value_size=size, wants_value=True)
        )
        if reply.status != 200:
            failure = json.loads(reply.body)
            raise RequestError(_KINDS[failure["type"]], failure["message"])
        return reply.value

    def status(self) -> Status:
        return self._shielded(lambda: self._supervisor.status() | {"requests": self._metrics.requests})

    def close(self) -> None:
        """Requests that other threads have open fail."""
        with self._changed:
            if self._closed or os.getpid() != self._owner:
                return
            self._closed = True
            while self._users:
                self._supervisor.fail_all(RequestError(Kind.UNAVAILABLE, "The model was closed meanwhile."))
                self._changed.wait(0.05)
        self._resources.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise FatalError("The model is closed.")
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()


def _plain(value: Any) -> tuple[Any, int]:
    """A copy in the types that JSON has, and about as many bytes as its JSON would take."""
    if isinstance(value, str):
        return str.__str__(value), len(value) + _PUNCTUATION
    if value is None or isinstance(value, int | float):
        return value, _PUNCTUATION
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return [item for item, _ in items], sum(size for _, size in items) + _PUNCTUATION
    if isinstance(value, dict):
        items, size = _plain(list(value.values()))
        return dict(zip(map(str, value), items, strict=True)), size
    for method in ("tolist", "to_pylist"):  # the arrays and columns of NumPy, pandas and Arrow
        if hasattr(value, method):
            return _plain(getattr(value, method)())
    raise RequestError(Kind.INVALID_INPUT, f"The request holds a {type(value).__name__}, which JSON has no form for.")
