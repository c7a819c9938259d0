"""Runs a host in the foreground, so that an open port means a model that has answered and still can."""

import http.client
import json
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import settings as settings_module
from safeserve.core.cache import read_json
from safeserve.core.errors import StartError
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.hosts.address import Address
from safeserve.hosts.servers import Server
from safeserve.supervisor.supervisor import Status

_DRAIN_SECONDS = 25.0  # SageMaker and Kubernetes follow SIGTERM with SIGKILL after 30
_QUIET_SECONDS = 0.5
_POLL = 0.1
_MAX_REPLY_BYTES = 64 * 2**20


class Launcher:
    def __init__(
        self,
        server: type[Server],
        model: Checkpoint,
        name: str,
        chosen: dict[str, Any],
        inference: Address,
        metrics: Address,
    ) -> None:
        """`chosen` holds the settings that someone has set. Owning the host lets us give the others better defaults."""
        server.check_installed()
        self._server = server
        for address in (inference, metrics):
            if problem := address.why_unusable():
                raise StartError(f"Cannot listen on {address.url}: {problem}. Choose another address or port.")
        self._chosen: dict[str, Any] = {"max_reply_bytes": _MAX_REPLY_BYTES} | chosen
        if not chosen.get("workers"):
            self._chosen["workers"] = (
                1 if chosen.get("device") == "cpu" or chosen.get("model_parallel") else max(1, len(driver.gpus()))
            )
        self._settings = Settings(**self._chosen)
        self._model, self._name, self._inference, self._metrics = model, name, inference, metrics
        self._signals = 0
        self._answered_at = 0.0
        self._done = threading.Event()

    def run(self, on_open: Callable[[], None], on_status: Callable[[Status], None]) -> None:
        """Returns after a signal and a drain. Raises StartError when the model cannot serve, at the start or later."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        # The host's sockets live here, and their paths must be short and plain.
        parent = tempfile.gettempdir() if re.fullmatch(r"[\w/.-]{1,48}", tempfile.gettempdir(), re.ASCII) else "/tmp"
        with tempfile.TemporaryDirectory(prefix="safeserve-", dir=parent, ignore_cleanup_errors=True) as home:
            self._status_dir = Path(self._settings.status_dir or Path(home, "status"))
            self._began = time.time()
            environ = _absolute_paths(os.environ | settings_module.to_environ(self._chosen))
            environ["SAFESERVE_STATUS_DIR"] = str(self._status_dir)
            ports = [self._inference, self._metrics]
            host = self._server(Path(home), self._model, self._name, self._settings, environ, ports)
            try:
                if self._start(host, on_status):
                    self._watch(host, on_open, on_status)
                    self._drain()
            finally:
                self._done.set()
                host.stop()

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def _workers(self, host: Server) -> list[Status]:
        """The status of each live worker. Raises if any has given up."""
        statuses = []
        for path in self._status_dir.glob("[0-9]*.json"):
            status, written = read_json(path), path.stat().st_mtime
            if written >= self._began and status.get("error"):
                raise StartError(status["error"])
            if status and written >= max(self._began, time.time() - 5):
                statuses.append(status)
        if not host.running:
            raise StartError(f"{host.title} exited. Its own messages, if any, are above.")
        return statuses

    def _start(self, host: Server, on_status: Callable[[Status], None]) -> bool:
        """Waits, with the ports shut, until every worker's model has answered."""
        seen_at = time.monotonic()
        while not self._signals:
            workers = self._workers(host)
            if workers:
                seen_at = time.monotonic()
                on_status(workers[0])
            elif time.monotonic() - seen_at > 6 * self._settings.hang_timeout:
                raise StartError(f"{host.title} could not start its worker. Its own messages, if any, are above.")
            if sum(status["ready"] for status in workers) >= self._settings.workers:
                return True
            time.sleep(_POLL)
        return False

    def _watch(self, host: Server, on_open: Callable[[], None], on_status: Callable[[Status], None]) -> None:
        """A status request queues like any other. So unless a worker is busy, one without a reply means a wedge.

        The clock starts before the ports open, because a caller may be answered before we are.
        """
        busy_at, announced = time.monotonic(), False
        threading.Thread(target=self._open_and_keep_asking, args=[host], daemon=True).start()
        limit = max(30.0, 1.5 * self._settings.hang_timeout)
        while not self._signals:
            workers = self._workers(host)
            if workers:
                on_status(workers[0])
            if self._answered_at and not announced:
                on_open()
                announced = True
            if any(status["busy"] for status in workers):
                busy_at = time.monotonic()
            if time.monotonic() - max(self._answered_at, busy_at) > limit:
                raise StartError(
                    f"{host.title} has answered nothing for {limit:g} s, and no worker is busy: it is stuck."
                )
            time.sleep(5 * _POLL if announced else _POLL)

    def _open_and_keep_asking(self, host: Server) -> None:
        while not self._done.is_set():
            if not self._answered_at:
                host.open_ports()
            if self._ask_status(timeout=self._settings.request_timeout):
                self._answered_at = time.monotonic()
            self._done.wait(3 if self._answered_at else _POLL)

    def _drain(self) -> None:
        """Serves on until each worker has given its status twice, with nothing in between and nothing open."""
        log.info("stopping once open requests are answered, in %g s at most", _DRAIN_SECONDS)
        quiet = threading.Event()

        def wait_for_quiet() -> None:
            served: dict[int | None, int] = {}  # Workers take turns to answer, and each counts its own requests.
            unchanged = 0
            while not self._done.is_set():
                status = self._ask_status(_DRAIN_SECONDS)
                still = status and served.get(status["engine_pid"]) == status["requests"]
                unchanged = unchanged + 1 if status and still and not status["open_requests"] else 0
                if status:
                    served[status["engine_pid"]] = status["requests"]
                if unchanged >= self._settings.workers and not self._any_busy():
                    quiet.set()
                time.sleep(_QUIET_SECONDS / self._settings.workers)

        threading.Thread(target=wait_for_quiet, daemon=True).start()
        deadline = time.monotonic() + _DRAIN_SECONDS - 1
        while not quiet.wait(_POLL) and self._signals < 2:
            if time.monotonic() > deadline:
                log.warning("stopping with requests still arriving or open")
                break

    def _any_busy(self) -> bool:
        """With several workers, a status request may pass through an idle one."""
        fresh = (path for path in self._status_dir.glob("[0-9]*.json") if path.stat().st_mtime > time.time() - 5)
        return self._settings.workers > 1 and any(read_json(path).get("busy") for path in fresh)

    def _ask_status(self, timeout: float) -> Status | None:
        connection = http.client.HTTPConnection(*self._inference.local, timeout=timeout)
        try:
            body, headers = '{"safeserve": "status"}', {"Content-Type": "application/json"}
            connection.request("POST", f"/predictions/{self._name}", body, headers)
            reply = connection.getresponse()
            return json.load(reply) if reply.status == 200 else None
        except (OSError, ValueError, http.client.HTTPException):
            return None
        finally:
            connection.close()


def _absolute_paths(environ: dict[str, str]) -> dict[str, str]:
    """The host runs in another folder."""
    paths = [str(Path(path).absolute()) for path in environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return environ | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})
