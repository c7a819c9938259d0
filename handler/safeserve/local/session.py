"""One model's supervisor and service, owned by the calling process."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from safeserve.archives.source import Source
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.files import scratch_folder
from safeserve.core.log import log
from safeserve.core.settings import SERVE_DEFAULTS, Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.launcher import snapshot
from safeserve.service.hooks import Hooks, find_hooks
from safeserve.service.metrics import Metrics
from safeserve.service.service import Service
from safeserve.supervisor.supervisor import Status, Supervisor
from safeserve.wire.message import JSON, Incoming, Part, Reply

_KINDS = {kind.label: kind for kind in Kind}
_LONGEST_EXIT = 5.0  # seconds


class Session:
    """Any thread may send requests."""

    def __init__(self, source: Source, flags: Mapping[str, str], defaults: Mapping[str, Any] = {}) -> None:
        """Returns once the model has answered. `defaults` are for the settings that nobody has set."""
        checkpoint, root = source.checkpoint, source.checkpoint.root
        self.settings = Settings(**{**SERVE_DEFAULTS, **defaults, **checkpoint.chosen(os.environ, flags)})
        if hooks := find_hooks(checkpoint.code):
            log.warning("the hooks in %s are not applied, because they are for the bodies of a model server", hooks)
        self._owner, self._numbers, self._metrics = os.getpid(), itertools.count(), Metrics()
        self._changed, self._users, self._closed = threading.Condition(), 0, False
        with contextlib.ExitStack() as stack:
            if not source.fixed:  # A notebook may train and save again while this one is loaded.
                home = stack.enter_context(scratch_folder("safeserve-model-"))
                root = home / "model"
                snapshot.place(checkpoint, root, home / "code", copy=True)
            self._supervisor = Supervisor(ModelSpec(root.resolve(), self.settings, version=checkpoint.version))
            stack.callback(self._end_processes)
            try:
                self._service = Service(self._supervisor, self.settings, self._metrics, Hooks(None), log_failures=False)
            except FatalError as error:
                raise FatalError(str(error).replace(str(root.resolve()), str(checkpoint.root))) from None
            self._resources = stack.pop_all()
        self.info = self._service.info
        self.model_version = self._service.model_version
        self.identity = self._supervisor.identity

    def send(self, incoming: Incoming) -> Reply:
        name = str(next(self._numbers))
        with self._in_use():
            try:
                replies = self._service.open({name: incoming._replace(can_stream=False)})
                return (replies or self._service.collect(None, name))[name]
            finally:
                if self._service.holds(name):  # The caller was interrupted.
                    self._service.drop(name)

    def ask(self, body: dict[str, Any], accept: str = JSON, profile: str = "") -> bytes:
        """Raises RequestError in place of an error's reply."""
        try:
            content = json.dumps(body, ensure_ascii=False, default=_as_list).encode(errors="replace")
        except (TypeError, ValueError) as error:
            raise RequestError(Kind.INVALID_INPUT, f"The request cannot be written as JSON: {error}.") from None
        headers = {"content-type": JSON, "accept": accept, "x-safeserve-profile": profile}
        reply = self.send(Incoming({"body": Part(content)}, headers))
        if reply.status != 200:
            failure = json.loads(reply.body)
            raise RequestError(_KINDS[failure["type"]], failure["message"])
        return reply.body

    def status(self) -> Status:
        with self._in_use():
            return self._supervisor.status() | {"requests": self._metrics.requests}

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
        if os.getpid() != self._owner:
            raise FatalError("The model was loaded before a fork, which its threads did not survive. Load it after.")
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

    def _end_processes(self) -> None:
        """A forked child of the program holds the lifelines open too, so cutting them may not be enough."""
        processes = []
        for pid in self._supervisor.pids():
            with contextlib.suppress(psutil.Error):
                processes.append(psutil.Process(pid))
        self._supervisor.close()
        deadline = time.monotonic() + _LONGEST_EXIT
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.005)


def _as_list(value: Any) -> Any:
    """For the arrays and columns of NumPy, pandas and Arrow."""
    for method in ("tolist", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")
