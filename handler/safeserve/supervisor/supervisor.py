"""Runs the policy against real processes, on a thread of its own, and lets any thread submit requests."""

import contextvars
import dataclasses
import itertools
import select
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any

from safeserve import __version__
from safeserve.checkpoint.identity import Identity
from safeserve.core.clock import AwakeClock
from safeserve.core.errors import Failure, FatalError, Kind, RequestError
from safeserve.core.jobs import GeneratedToken, Job
from safeserve.diagnostics.catalogue import describe
from safeserve.ipc.messages import ModelInfo, ModelSpec, StartupReport, StepResult
from safeserve.supervisor.ledger import Outcome
from safeserve.supervisor.policy import Role
from safeserve.supervisor.processes import shared_out_memory
from safeserve.supervisor.workers import Worker, Workers

_TICK = 0.25

Status = dict[str, Any]


class Supervisor:
    def __init__(
        self,
        model: ModelSpec,
        observe: Callable[[Status], None] = lambda _: None,
        remember: bool = True,
        workers: int = 1,
    ) -> None:
        """`observe` gets the status a few times a second. Without `remember`, cached failures are tried again."""
        self._observe = observe
        self._archive_version, self._parameters = model.version, model.settings.parameters
        self._changed = threading.Condition()
        self._numbers = itertools.count(1)
        self._outcomes: dict[int, Outcome] = {}
        self._listeners: dict[int, Callable[[], None]] = {}
        self._closed = False
        self._wake, self._waker = socket.socketpair()
        self._clock = AwakeClock()  # It is read only under the lock.
        self._workers = Workers(model, workers, self._answer, self._clock(), remember)
        in_context = contextvars.copy_context().run  # so that its log lines name the model, as the caller's do
        self._thread = threading.Thread(target=in_context, args=[self._run], name="safeserve-supervisor", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> ModelInfo:
        """Returns once a request has been answered, or raises FatalError."""
        with self._changed:
            first = self._workers.first
            self._changed.wait_for(lambda: first.ready or first.fatal)
            if first.fatal or first.startup_report is None:
                raise FatalError(str(first.fatal))
            info = first.startup_report.info
        [number] = self.submit([info.trial or Job([], [])])
        if isinstance(outcome := self.collect({number: None})[number], RequestError):
            raise FatalError(f"A trial request failed: {outcome.message}")
        return info

    @property
    def startup_report(self) -> StartupReport | None:
        return self._workers.first.startup_report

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
        """Tokens a second, of the engines that have a backlog."""
        return sum(policy.speed or 0 for policy in self._workers.policies) or None

    @property
    def pace(self) -> float | None:
        return sum(policy.pace or 0 for policy in self._workers.policies) or None

    def pids(self) -> list[int]:
        with self._changed:
            return [pid for worker in self._workers for pid in worker.processes.pids()]

    def memory(self) -> int:
        """The bytes that the model's processes take."""
        return shared_out_memory(self.pids())

    def submit(self, jobs: list[Job], on_news: Callable[[], None] | None = None) -> list[int]:
        """`on_news` is for a caller who cannot wait in `collect`. Any thread may call it, and it must not block."""
        with self._changed:
            numbered = {next(self._numbers): job for job in jobs}
            if on_news:
                self._listeners |= dict.fromkeys(numbered, on_news)
            now = self._clock()
            if jobs:
                self._workers.choose(jobs[0], now).submit(numbered, now)
            if any(worker.processes.backlog for worker in self._workers):
                self._waker.send(b".")
            return list(numbered)

    def share_cores(self, share: float) -> None:
        """The engines use this share of their threads, since other models are at work."""
        with self._changed:
            for policy in self._workers.policies:
                policy.share_cores(share, self._clock())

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
                elif seen is not None and (fresh := self._tokens(number)[seen:]):
                    found[number] = fresh
            return found

        with self._changed:
            return self._changed.wait_for(news, seconds)

    def cancel(self, number: int) -> None:
        with self._changed:
            for policy in self._workers.policies:
                policy.cancel(number, RequestError(Kind.UNAVAILABLE, "The caller has left."), self._clock())
            self._outcomes.pop(number, None)

    def fail(self, numbers: list[int], error: RequestError) -> None:
        with self._changed:
            for policy, number in itertools.product(self._workers.policies, numbers):
                policy.cancel(number, error, self._clock())
            self._changed.notify_all()

    def fail_all(self, error: RequestError) -> None:
        with self._changed:
            for policy in self._workers.policies:
                policy.cancel_all(error, self._clock())
            self._changed.notify_all()

    def status(self) -> Status:
        with self._changed:
            leader, policies = self._workers.leader, self._workers.policies
            policy = leader.policy
            report, trial, own = policy.startup_report, policy.engine(Role.TRIAL), _worker_status(leader)
            info = policy.info
            return {
                "version": __version__,
                "model_version": self.model_version,
                **{
                    name: getattr(info, name, None)
                    for name in ("task", "precision", "layout", "layout_reason", "max_tokens", "labels", "dimensions")
                },
                **{name: getattr(info, name, None) for name in ("temperature", "threshold", "proof", "attention")},
                **{name: getattr(report, name, None) for name in ("device", "threads")},
                "parameters": dict(self._parameters),
                "prompts": info.prompts.by_name if info else {},
                "tasks": [info.task, *info.also] if info else [],
                "precisions": list(map(dataclasses.asdict, info.precisions)) if info else [],
                "budgets": dataclasses.asdict(info.budgets) if info and info.budgets else None,
                **own,
                "batch_tokens": policy.batch_tokens,
                "workers": list(map(_worker_status, self._workers)),
                "ready": policy.ready and not policy.fatal,
                "settled": self._workers.settled,
                "trying": trial.plan.mode if trial else None,
                "restarts": sum(each.restarts for each in policies),
                "worker_restarts": 0,  # Only a host's worker can know of those before it.
                "open_requests": sum(len(each.ledger) for each in policies),
                "warnings": [*info.warnings, *report.warnings] if info and report else [],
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

    def _tokens(self, number: int) -> list[GeneratedToken]:
        return max((policy.ledger.tokens(number) for policy in self._workers.policies), key=len)

    @property
    def _has_failed(self) -> bool:
        return self._workers.leader.policy.fatal is not None

    def _run(self) -> None:
        failure = Failure("the server is stopping")
        try:
            self._loop()
        except Exception as error:  # With this thread gone nothing would be answered, so the worker must say so.
            traceback.print_exc()
            failure = Failure(f"the supervisor failed: {describe(error)}", "Please report this.")
        with self._changed:
            for processes, policy in self._workers:
                policy.give_up(failure, self._clock())
                processes.close()
            self._changed.notify_all()
        if not self._closed:
            self._observe(self.status())

    def _loop(self) -> None:
        tick_at = 0.0
        while not self._closed and not self._has_failed:
            poller = select.poll()
            with self._changed:
                if ticked := self._clock() >= tick_at:
                    tick_at = self._clock() + _TICK
                for worker in self._workers:
                    self._listen_to(worker)
                    if ticked:
                        worker.policy.tick(self._clock())
                self._workers.tend(self._clock())
                for worker in self._workers:
                    worker.processes.register(poller)
                self._changed.notify_all()
                seconds = max(0.0, tick_at - self._clock())
            if ticked and not self._has_failed:
                self._observe(self.status())
            poller.register(self._wake, select.POLLIN)
            if self._wake.fileno() in dict(poller.poll(seconds * 1000)):
                self._wake.recv(4096)

    def _listen_to(self, worker: Worker) -> None:
        for number, message in worker.processes.events():
            worker.policy.hear(number, message, self._clock())
            if isinstance(message, StepResult):
                for streamed in message.tokens.keys() & self._listeners.keys():
                    self._listeners[streamed]()


def _worker_status(worker: Worker) -> Status:
    processes, policy = worker
    serving = policy.engine(Role.SERVING)
    gpu = serving.gpu if serving else None
    return {
        "mode": serving.plan.mode if serving else None,
        "precision": policy.info.precision if policy.info else None,
        "engine_pid": processes.pid(serving.number) if serving else None,
        "gpu": gpu.index if gpu else None,
        "gpu_memory": gpu.memory if gpu else 0,
        "graphs": gpu.graphs if gpu else 0,
        "restarts": policy.restarts,
        "open_requests": len(policy.ledger),
        "error": str(policy.fatal) if policy.fatal else None,
    }
