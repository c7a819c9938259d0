"""Runs the policy against real processes, on a thread of its own, and lets any thread submit requests."""

import contextvars
import dataclasses
import itertools
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from safeserve import __version__
from safeserve.checkpoint.identity import Identity
from safeserve.core import modes
from safeserve.core.errors import Failure, FatalError, Kind, RequestError
from safeserve.core.jobs import GeneratedToken, Job
from safeserve.core.layouts import PACKED, POOLED
from safeserve.diagnostics.catalogue import describe
from safeserve.ipc.messages import ModelInfo, ModelSpec, StartupReport, StepResult
from safeserve.supervisor.ledger import Outcome
from safeserve.supervisor.policy import Policy, Role
from safeserve.supervisor.processes import Processes, shared_out_memory

_TICK = 0.25

Status = dict[str, Any]


class Supervisor:
    def __init__(
        self, model: ModelSpec, observe: Callable[[Status], None] = lambda _: None, remember: bool = True
    ) -> None:
        """`observe` gets the status a few times a second. Without `remember`, cached failures are tried again."""
        self._observe = observe
        self._archive_version = model.version
        self._changed = threading.Condition()
        self._numbers = itertools.count(1)
        self._outcomes: dict[int, Outcome] = {}
        self._listeners: dict[int, Callable[[], None]] = {}
        self._closed = False
        self._wake, self._waker = socket.socketpair()
        self._processes = Processes(model)
        settings = model.settings
        on_top = modes.ladder("cpu", settings.compile, served=True)[0]
        first_mode = modes.NATIVE if on_top == modes.NATIVE and settings.device != "cuda" else modes.EAGER
        self._policy = Policy(settings, self._processes, self._answer, time.monotonic(), remember, first_mode)
        in_context = contextvars.copy_context().run  # so that its log lines name the model, as the caller's do
        self._thread = threading.Thread(target=in_context, args=[self._run], name="safeserve-supervisor", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> ModelInfo:
        """Returns once a request has been answered, or raises FatalError."""
        with self._changed:
            self._changed.wait_for(lambda: self._policy.ready or self._policy.fatal)
            if self._policy.fatal or self._policy.startup_report is None:
                raise FatalError(str(self._policy.fatal))
            info = self._policy.startup_report.info
        [number] = self.submit([info.trial or Job([], [])])
        if isinstance(outcome := self.collect({number: None})[number], RequestError):
            raise FatalError(f"A trial request failed: {outcome.message}")
        return info

    @property
    def startup_report(self) -> StartupReport | None:
        return self._policy.startup_report

    @property
    def model_version(self) -> str | None:
        return self._archive_version or self.files_version

    @property
    def files_version(self) -> str | None:
        return self.startup_report.identity.version if self.startup_report else None

    @property
    def identity(self) -> Identity:
        return self.startup_report.identity if self.startup_report else Identity()

    @property
    def speed(self) -> float | None:
        return self._policy.speed

    def pids(self) -> list[int]:
        with self._changed:
            return self._processes.pids()

    def memory(self) -> int:
        """The bytes that the model's processes take."""
        return shared_out_memory(self.pids())

    def submit(self, jobs: list[Job], on_news: Callable[[], None] | None = None) -> list[int]:
        """`on_news` is for a caller who cannot wait in `collect`. Any thread may call it, and it must not block."""
        with self._changed:
            numbered = {next(self._numbers): job for job in jobs}
            if on_news:
                self._listeners |= dict.fromkeys(numbered, on_news)
            self._policy.submit(numbered, time.monotonic())
            if self._processes.backlog:
                self._waker.send(b".")
            return list(numbered)

    def collect(
        self, wanted: dict[int, int | None], seconds: float | None = None
    ) -> dict[int, Outcome | list[GeneratedToken]]:
        """Waits for news of any of these requests. Each has a deadline, so this returns.

        A stream comes with the number of its tokens that have been seen. An outcome is handed over once.
        """

        def news() -> dict[int, Outcome | list[GeneratedToken]]:
            found: dict[int, Outcome | list[GeneratedToken]] = {}
            for number, seen in wanted.items():
                if number in self._outcomes:
                    found[number] = self._outcomes.pop(number)
                elif seen is not None and (fresh := self._policy.ledger.tokens(number)[seen:]):
                    found[number] = fresh
            return found

        with self._changed:
            return self._changed.wait_for(news, seconds)

    def cancel(self, number: int) -> None:
        with self._changed:
            self._policy.cancel(number, RequestError(Kind.UNAVAILABLE, "The caller has left."), time.monotonic())
            self._outcomes.pop(number, None)

    def fail_all(self, error: RequestError) -> None:
        with self._changed:
            self._policy.cancel_all(error, time.monotonic())
            self._changed.notify_all()

    def status(self) -> Status:
        with self._changed:
            policy = self._policy
            report = policy.startup_report
            serving, trial = policy.engine(Role.SERVING), policy.engine(Role.TRIAL)
            info = report.info if report else None
            return {
                "version": __version__,
                "model_version": self.model_version,
                **{
                    name: getattr(info, name, None)
                    for name in ("task", "precision", "layout", "layout_reason", "max_tokens", "labels", "dimensions")
                },
                **{name: getattr(info, name, None) for name in ("temperature", "threshold")},
                **(_native_layout(info) if info and serving and serving.plan.mode == modes.NATIVE else {}),
                **{name: getattr(report, name, None) for name in ("device", "threads")},
                "tasks": [info.task, *info.also] if info else [],
                "precisions": list(map(dataclasses.asdict, info.precisions)) if info else [],
                "budgets": dataclasses.asdict(info.budgets) if info and info.budgets else None,
                "mode": serving.plan.mode if serving else None,
                "ready": policy.ready and not policy.fatal,
                "settled": policy.settled,
                "trying": trial.plan.mode if trial else None,
                "engine_pid": self._processes.pid(serving.number) if serving else None,
                "restarts": policy.restarts,
                "worker_restarts": 0,  # Only a worker can know of those before it.
                "open_requests": len(policy.ledger),
                "error": str(policy.fatal) if policy.fatal else None,
                "warnings": report.warnings if report else [],
                "ladder": policy.ladder.modes if policy.ladder else [],
                "attempts": [dataclasses.asdict(each) for each in policy.ladder.attempts] if policy.ladder else [],
                "stack": report.stack if report else {},
            }

    def close(self) -> None:
        self._closed = True
        self._waker.send(b".")
        self._thread.join()
        self._wake.close()
        self._waker.close()

    def _answer(self, number: int, outcome: Outcome) -> None:
        self._outcomes[number] = outcome
        if on_news := self._listeners.pop(number, None):
            on_news()

    def _run(self) -> None:
        failure = Failure("the server is stopping")
        try:
            self._loop()
        except Exception as error:  # With this thread gone nothing would be answered, so the worker must say so.
            traceback.print_exc()
            failure = Failure(f"the supervisor failed: {describe(error)}", "Please report this.")
        with self._changed:
            self._policy.give_up(failure, time.monotonic())
            self._processes.close()
            self._changed.notify_all()
        if not self._closed:
            self._observe(self.status())

    def _loop(self) -> None:
        tick_at = 0.0
        while not self._closed and not self._policy.fatal:
            with self._changed:
                for number, message in self._processes.events():
                    self._policy.hear(number, message, time.monotonic())
                    if isinstance(message, StepResult):
                        for streamed in message.tokens.keys() & self._listeners.keys():
                            self._listeners[streamed]()
                if ticked := time.monotonic() >= tick_at:
                    self._policy.tick(time.monotonic())
                    tick_at = time.monotonic() + _TICK
                poller = self._processes.poller()
                self._changed.notify_all()
            if ticked and not self._policy.fatal:
                self._observe(self.status())
            poller.register(self._wake, select.POLLIN)
            if self._wake.fileno() in dict(poller.poll(max(0.0, tick_at - time.monotonic()) * 1000)):
                self._wake.recv(4096)


def _native_layout(info: ModelInfo) -> Status:
    """It has its own, whatever the stock model can do."""
    return {"layout": POOLED if info.budgets else PACKED, "layout_reason": None}
