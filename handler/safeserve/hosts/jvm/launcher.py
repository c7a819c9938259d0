"""Runs a host in the foreground, so that an open port means a model that has answered and still can."""

import dataclasses
import http.client
import json
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import settings as settings_module
from safeserve.core.clock import AwakeClock
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import Settings
from safeserve.hosts.address import Address
from safeserve.hosts.jvm import launch, status_files
from safeserve.hosts.jvm.command import Server
from safeserve.service.hooks import find_hooks
from safeserve.supervisor.supervisor import Status
from safeserve.supervisor.workers import worker_count

DRAIN_SECONDS = 25.0  # SageMaker and Kubernetes follow SIGTERM with SIGKILL after 30
_QUIET_SECONDS = 0.5
_POLL = 0.1
_HOME_BYTES = 16 * 2**20  # The host unpacks its native libraries there.


class Launcher:
    def __init__(
        self,
        server: type[Server],
        model: Checkpoint,
        name: str,
        chosen: dict[str, Any],
        inference: Address,
        metrics: Address,
        copy_model: bool,
    ) -> None:
        """`chosen` holds the settings that someone has set. Owning the host lets us give the others better defaults."""
        server.check_installed()
        find_hooks(model.code)  # The worker will see only our copy, which passes for an archive.
        self._server = server
        self._chosen: dict[str, Any] = settings_module.SERVE_DEFAULTS | chosen
        self._chosen["workers"] = worker_count(Settings(**self._chosen))
        self._settings = Settings(**self._chosen)
        self._model, self._name, self._inference, self._metrics = model, name, inference, metrics
        self._check_ports_free()
        self._copy_model = copy_model
        self._pids: set[int] = set()  # of the workers
        self._signals = 0
        self._answered_at = 0.0
        self._done = threading.Event()

    def run(self, on_open: Callable[[], None], on_status: Callable[[Status], None]) -> None:
        """Returns after a signal and a drain. Raises FatalError when the model cannot serve, at the start or later."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        # The host's sockets live here, and their paths must be short and plain.
        parent = tempfile.gettempdir() if re.fullmatch(r"[\w/.-]{1,40}", tempfile.gettempdir(), re.ASCII) else "/tmp"
        if (free := shutil.disk_usage(parent).free) < _HOME_BYTES:
            raise FatalError(
                f"{parent} has {free / 1e3:,.0f} kB free, and the host needs {_HOME_BYTES / 1e6:.0f} MB there. "
                "Free some space, or point TMPDIR at a larger disk."
            )
        with scratch_folder("host", parent) as home:
            self._status_dir = Path(self._settings.status_dir or Path(home, "status"))
            self._launch_file = Path(home, "launch.json")
            self._launch = launch.Launch(self._inference.port, time.time(), self._model.version)
            self._launch.write(self._launch_file)
            environ = _absolute_paths(os.environ | settings_module.to_environ(self._chosen))
            environ |= {"SAFESERVE_STATUS_DIR": str(self._status_dir), launch.VARIABLE: str(self._launch_file)}
            ports = [self._inference, self._metrics]
            host = self._server(home, self._model, self._copy_model, self._name, self._settings, environ, ports)
            try:
                if self._start(host, on_status):
                    self._watch(host, on_open, on_status)
                    self._drain()
            finally:
                self._done.set()
                host.stop()

    def _check_ports_free(self) -> None:
        for address in (self._inference, self._metrics):
            address.check_free()

    def _tell_workers(self, **changes: Any) -> None:
        self._launch = dataclasses.replace(self._launch, **changes)
        try:
            self._launch.write(self._launch_file)
        except OSError as error:
            log.warning("the workers cannot be told anything more: %s", error)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def _workers(self, host: Server) -> list[Status]:
        """The status of each live worker. Raises if any has given up."""
        entries = status_files.read(self._status_dir, self._launch.began)
        for _, status, _ in entries:
            if status["error"]:  # The user knows the model by its own folder, and not by our copy.
                raise FatalError(status["error"].replace(str(host.model_root), str(self._model.root)))
        if not host.running:
            if not self._answered_at:
                self._check_ports_free()
            raise FatalError(f"{host.title} exited. If it left no message above and nobody killed it, memory ran out.")
        alive = {entry.pid for entry in entries if status_files.is_alive(entry.pid)}
        for pid in self._pids - alive:
            log.error(
                "the worker with pid %d died, and its open requests have failed. %s starts another, and new requests "
                "wait for that. %s",
                pid,
                host.title,
                "If nobody killed it, memory ran out: add memory, or lower max_open_bytes.",
            )
        self._pids = alive
        return [status for pid, status, written in entries if pid in alive and written >= time.time() - 5]

    def _start(self, host: Server, on_status: Callable[[Status], None]) -> bool:
        """Waits, with the ports shut, until every worker's model has answered."""
        seen_at = time.monotonic()
        while not self._signals:
            workers = self._workers(host)
            if workers:
                seen_at = time.monotonic()
                on_status(workers[0])
            elif time.monotonic() - seen_at > 6 * self._settings.hang_timeout:
                raise FatalError(f"{host.title} could not start its worker. Its own messages, if any, are above.")
            if sum(status["ready"] for status in workers) >= self._settings.workers:
                if len(versions := {status["files_version"] for status in workers}) > 1:
                    raise FatalError("The model's files changed while the workers were loading them. Start again.")
                self._tell_workers(files_version=versions.pop())
                return True
            time.sleep(_POLL)
        return False

    def _watch(self, host: Server, on_open: Callable[[], None], on_status: Callable[[Status], None]) -> None:
        """A status request queues like any other. So unless a worker is busy, one without a reply means a wedge.

        The clock starts before the ports open, because a caller may be answered before we are.
        """
        clock, alive_at, answered_at, announced = AwakeClock(), 0.0, self._answered_at, False
        threading.Thread(target=self._open_and_keep_asking, args=[host], daemon=True).start()
        limit = max(30.0, 1.5 * self._settings.hang_timeout)
        while not self._signals:
            workers = self._workers(host)
            if workers:
                on_status(workers[0])
            if self._answered_at and not announced:
                on_open()
                announced = True
            if self._answered_at != answered_at or any(status["busy"] for status in workers):
                alive_at, answered_at = clock(), self._answered_at
            if clock() - alive_at > limit:
                raise FatalError(
                    f"{host.title} has answered nothing for {limit:g} s, and no worker is busy: it is stuck."
                )
            time.sleep(5 * _POLL if announced else _POLL)

    def _open_and_keep_asking(self, host: Server) -> None:
        while not self._done.is_set():
            if not self._answered_at:
                host.open_ports()
            status = self._ask_status(timeout=self._settings.request_timeout)
            if status and (self._answered_at or self._is_ours(status)):
                self._answered_at = time.monotonic()
            self._done.wait(3 if self._answered_at else _POLL)

    def _is_ours(self, status: Status) -> bool:
        """The ports are shut while the model loads, so another server may have taken them."""
        return any(each["engine_pid"] == status.get("engine_pid") for each in self._fresh_statuses())

    def _drain(self) -> None:
        """Serves on while requests keep coming, until the workers refuse new ones so as to finish the rest in time."""
        log.info("stopping once open requests are answered, in %g s at most", DRAIN_SECONDS)
        deadline = time.monotonic() + DRAIN_SECONDS - 1
        self._tell_workers(stop_at=deadline - 1)
        quiet = threading.Event()
        threading.Thread(target=self._wait_for_quiet, args=[quiet], daemon=True).start()
        while not quiet.wait(_POLL) and self._signals < 2:
            statuses = self._fresh_statuses()
            if statuses and all(status["drained"] for status in statuses):
                time.sleep(_QUIET_SECONDS)  # for the last replies to leave
                break
            if time.monotonic() > deadline:
                log.warning("stopping with requests still open")
                break

    def _wait_for_quiet(self, quiet: threading.Event) -> None:
        """Until each worker has given its status twice, with nothing in between and nothing open."""
        served: dict[int | None, int] = {}  # Workers take turns to answer, and each counts its own requests.
        unchanged = 0
        while not self._done.is_set():
            status = self._ask_status(DRAIN_SECONDS)
            still = status and served.get(status["engine_pid"]) == status["requests"]
            unchanged = unchanged + 1 if status and still and not status["open_requests"] else 0
            if status:
                served[status["engine_pid"]] = status["requests"]
            # With several workers, a status request may pass through an idle one.
            busy = self._settings.workers > 1 and any(each["busy"] for each in self._fresh_statuses())
            if unchanged >= self._settings.workers and not busy:
                quiet.set()
            time.sleep(_QUIET_SECONDS / self._settings.workers)

    def _fresh_statuses(self) -> list[Status]:
        entries = status_files.read(self._status_dir, max(self._launch.began, time.time() - 5))
        return [status for _, status, _ in entries if not status["error"]]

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
