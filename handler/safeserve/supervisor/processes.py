"""Starts, watches and ends engine processes. It decides nothing."""

import contextlib
import errno
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from safeserve.core import scratch
from safeserve.core.errors import Failure
from safeserve.diagnostics import remedies
from safeserve.ipc.channel import Channel
from safeserve.ipc.lifeline import Lifeline
from safeserve.ipc.messages import FORK_ORDER, EngineMessage, Exited, Forked, ModelSpec, Order, Plan, Start

# Imports the worker's own copy of the package, wherever that is, and leaves neither it nor the cwd on the path.
_BOOT = (
    "import sys; sys.path.insert(0, {root!r}); import safeserve; "
    "sys.path[:] = filter(None, sys.path[1:]); from safeserve.engine.forkserver import serve_forks; serve_forks()"
)
_DEFAULTS = {
    "OPENBLAS_NUM_THREADS": "1",  # heads are small, and a second pool would spin against torch's
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",  # It would say that it cannot run a model without torch.
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # an import that asks for CUDA must not initialise it
    "TORCH_DISABLE_NATIVE_JIT": "1",  # recent torch sends even some eager operations through Triton
}
_PASSING = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_EXIT_CODE_WAIT = 0.3
_LONGEST_EXIT = 5.0
_RESPAWN_WAIT = 5.0
_IDLE_WAIT = 1.0  # for a fork server to reap its last engine


class Usage(NamedTuple):
    cpu_seconds: float = 0.0
    stopped: bool = False  # by a signal or a debugger
    runnable: bool = False  # on a core, or waiting for one


@dataclass
class _ForkServer:
    process: subprocess.Popen[bytes]
    channel: Channel
    lifeline: Lifeline
    needed_at: float

    def end(self) -> int:
        self.channel.socket.close()
        self.lifeline.cut()
        self.process.kill()
        return self.process.wait()


@dataclass
class _Engine:
    channel: Channel
    lifeline: Lifeline
    with_torch: bool
    pid: int | None = None
    code: int | None = None
    closed_at: float | None = None
    failure: Failure | None = None  # why it could not be ordered


_early: list[_ForkServer] = []


@contextlib.contextmanager
def starting_early() -> Iterator[None]:
    """A fork server for the mode native does its imports while this process does its own. A model will take it."""
    with contextlib.suppress(OSError):  # That model meets the same error, and reports it.
        _early.append(_start_fork_server(False, Path(os.devnull)))
    try:
        yield
    finally:
        while _early:
            _early.pop().end()


def _start_fork_server(with_torch: bool, folder: Path | None) -> _ForkServer:
    """It does an engine's imports if it is given the model's folder."""
    ours, theirs = socket.socketpair()
    lifeline = Lifeline()
    command = [sys.executable, "-c", _BOOT.format(root=str(Path(__file__).parents[2]))]
    command += [str(theirs.fileno()), str(lifeline.end), "torch" if with_torch else "native"]
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.callback(ours.close)
        on_failure.callback(lifeline.cut)
        process = subprocess.Popen(
            command + ([str(folder)] if folder else []),
            stdin=subprocess.DEVNULL,
            stdout=2,  # standard output may be carrying a JSON report
            pass_fds=(theirs.fileno(), lifeline.end),
            env=_DEFAULTS | dict(os.environ),
        )
        on_failure.pop_all()
    return _ForkServer(process, Channel(ours), lifeline, time.monotonic())


class Processes:
    def __init__(self, model: ModelSpec) -> None:
        self._model = model
        self._fork_servers: dict[bool, _ForkServer] = {}  # by whether it has torch
        self._spawned_at = 0.0
        self._engines: dict[int, _Engine] = {}
        self._ended: list[psutil.Process] = []  # engines that were told to go, and may not have yet
        with contextlib.suppress(IndexError):
            self._fork_servers[False] = _early.pop()
        if not model.settings.preload:
            self._end_fork_server(False)
        scratch.sweep()

    def start(self, number: int, plan: Plan) -> None:
        """Raises OSError, having started nothing, if there are no descriptors for it."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        try:
            engine = self._engines[number] = _Engine(Channel(ours), Lifeline(), plan.needs_torch)
        except OSError:
            ours.close()
            theirs.close()
            raise
        # If the order cannot be placed, the engine's socket reads as closed, and that is reported as a death.
        with theirs, contextlib.suppress(OSError):
            if (server := self._fork_servers.get(engine.with_torch)) is None or server.process.poll() is not None:
                self._end_fork_server(engine.with_torch)
                try:
                    server = self._spawn(engine.with_torch)
                except OSError as error:
                    cause = f"no process could be started for the engine: {error}"
                    engine.failure = Failure(cause, remedies.MAY_RUN_PYTHON, outside=error.errno in _PASSING)
                    raise
            socket.send_fds(server.channel.socket, [FORK_ORDER.pack(number)], [theirs.fileno(), engine.lifeline.end])
        engine.channel.send(Start(self._model, plan))

    def send(self, number: int, message: Order) -> None:
        self._engines[number].channel.send(message)

    def stop(self, number: int, hung: bool = False) -> None:
        engine = self._engines.pop(number)
        with contextlib.suppress(psutil.Error, OSError):
            self._ended = [*filter(_is_alive, self._ended), *([psutil.Process(engine.pid)] if engine.pid else [])]
        engine.channel.socket.close()
        engine.lifeline.cut()
        if hung and engine.pid is None:  # It was never forked, so the fork server is what hangs.
            self._end_fork_server(engine.with_torch)

    def close(self) -> None:
        """Returns once the engines' memory is free, and what they had in $TMPDIR is gone."""
        for number in list(self._engines):
            self.stop(number)
        for with_torch in list(self._fork_servers):
            self._end_fork_server(with_torch)
        deadline = time.monotonic() + _LONGEST_EXIT
        while any(map(_is_alive, self._ended)) and time.monotonic() < deadline:
            time.sleep(0.005)
        scratch.sweep()

    def pid(self, number: int) -> int | None:
        return self._engines[number].pid

    def pids(self) -> list[int]:
        """Of the fork servers and the engines."""
        engines = [engine.pid for engine in self._engines.values() if engine.pid]
        return [*engines, *(server.process.pid for server in self._fork_servers.values())]

    def usage(self, number: int) -> Usage:
        """The engine's, with its compilers. Until it is forked, the fork server's imports are its progress."""
        if pid := self._engines[number].pid:
            return _usage(pid, with_children=True)
        server = self._fork_servers.get(self._engines[number].with_torch)
        return _usage(server.process.pid, with_children=False) if server else Usage()

    @property
    def backlog(self) -> bool:
        return any(engine.channel.backlog for engine in self._engines.values())

    def register(self, poller: "select.poll") -> None:
        """It is then ready when `events` has something to do."""
        channels = [engine.channel for engine in self._engines.values() if engine.closed_at is None]
        for channel in channels + [server.channel for server in self._fork_servers.values()]:
            poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.backlog else 0))

    def events(self) -> Iterator[tuple[int, EngineMessage]]:
        """Each engine's messages, and last an Exited. Never waits."""
        now = time.monotonic()
        for with_torch in (False, True):
            self._tend_fork_server(with_torch, now)
        for number, engine in list(self._engines.items()):
            if number in self._engines and engine.closed_at is None:
                engine.channel.flush()
                try:
                    messages = engine.channel.receive()
                except EOFError:
                    messages, engine.closed_at = [], now
                for message in messages:
                    if isinstance(message, Forked):
                        engine.pid = message.pid
                    elif number in self._engines:
                        yield number, message
                # A child of the engine may hold its socket open, so an exit code is enough once all is read.
                if engine.code is not None and not messages:
                    engine.closed_at = now
            if number not in self._engines or engine.closed_at is None:
                continue
            if engine.code is not None or now - engine.closed_at > _EXIT_CODE_WAIT:
                yield number, engine.failure or Exited(number, engine.code)

    def _tend_fork_server(self, with_torch: bool, now: float) -> None:
        """It stays for as long as it has engines, or is the only one. So torch's memory is freed once native serves."""
        own = [engine for engine in self._engines.values() if engine.with_torch == with_torch]
        if (server := self._fork_servers.get(with_torch)) is None:
            if own and now - self._spawned_at > _RESPAWN_WAIT:
                with contextlib.suppress(OSError):
                    self._spawn(with_torch)
            return
        if own or not self._engines:
            server.needed_at = now
        elif now - server.needed_at > _IDLE_WAIT:
            self._end_fork_server(with_torch)
            return
        try:
            for exited in server.channel.receive():
                if exited.engine in self._engines:
                    self._engines[exited.engine].code = exited.code
        except EOFError:
            code = self._end_fork_server(with_torch)
            for engine in own:
                if engine.pid is None:  # It died with the fork server, perhaps of an import that crashed.
                    engine.code = code

    def _spawn(self, with_torch: bool) -> _ForkServer:
        self._spawned_at = time.monotonic()
        folder = self._model.folder if self._model.settings.preload else None
        server = self._fork_servers[with_torch] = _start_fork_server(with_torch, folder)
        return server

    def _end_fork_server(self, with_torch: bool) -> int | None:
        fork_server = self._fork_servers.pop(with_torch, None)
        return fork_server.end() if fork_server else None


def shared_out_memory(pids: list[int]) -> int:
    """In bytes. A page that several processes share is divided among them, so these figures can be added up."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            total += psutil.Process(pid).memory_full_info().pss
    return total


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):
        return False


def _usage(pid: int, with_children: bool) -> Usage:
    try:
        leader = psutil.Process(pid)
        stopped = leader.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        family = [leader, *leader.children(recursive=True)] if with_children else [leader]
    except (psutil.Error, OSError):
        return Usage()
    seconds, runnable = 0.0, False
    for member in family:
        with contextlib.suppress(psutil.Error, OSError):
            times = member.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
            runnable |= member.status() == psutil.STATUS_RUNNING
    return Usage(seconds, stopped, runnable)
