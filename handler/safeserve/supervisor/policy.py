"""What to start, stop and send after each event. It has no processes, threads or clock of its own.

Every event only updates the state; `_reconcile` then does whatever that state calls for. So a first start, a recovery
and a fallback are the same thing: serve eagerly, then climb to the best mode that is left. The one shortcut is a mode
that needs no torch, and so starts sooner than eager does. It takes eager's place for as long as nothing speaks
against it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from safeserve.core.errors import Failure, Kind, RequestError
from safeserve.core.jobs import Job, Result
from safeserve.core.log import log
from safeserve.core.modes import EAGER
from safeserve.core.settings import Settings
from safeserve.diagnostics import catalogue, remedies
from safeserve.ipc.messages import (
    NOTHING_STORED,
    Built,
    Cancel,
    EngineMessage,
    Exited,
    GpuUsage,
    ModelInfo,
    Order,
    Plan,
    Ready,
    ShareCores,
    StartupReport,
    StepResult,
    Trying,
    Work,
)
from safeserve.supervisor import liveness
from safeserve.supervisor.cached_ladder import CachedLadder
from safeserve.supervisor.ledger import Ledger, Outcome
from safeserve.supervisor.processes import Usage

_START_DELAYS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # after each failed start in a row; one more is fatal
_LONGEST_OUTAGE = 3  # times what one replacement may take
_RECENT = 60.0
_STALLED = 1.0  # seconds of silence, after which new requests go to other workers
_LONGEST_CLIMB_DELAY = 30.0


class Engines(Protocol):
    def start(self, number: int, plan: Plan) -> None: ...
    def send(self, number: int, message: Order) -> None: ...
    def stop(self, number: int, hung: bool = False) -> None: ...
    def usage(self, number: int) -> Usage: ...


class Role(Enum):
    STARTING = auto()  # needed before anything can be answered
    TRIAL = auto()  # building or probing a better mode
    SERVING = auto()
    RETIRING = auto()  # finishing its requests after a switch


@dataclass
class Engine:
    number: int
    plan: Plan
    role: Role
    watch: liveness.Liveness
    cpu_seconds: float = 0.0
    precision: str | None = None  # on trial in the first engine
    cpu_before: float = 0.0  # that trial
    share: float = 1.0  # of its threads
    gpu: GpuUsage | None = None


@dataclass
class _Suspicion:
    """A mode failed on these requests. It is dropped if eager answers them all."""

    mode: str
    failure: Failure
    requests: set[int]


class Policy:
    def __init__(
        self,
        settings: Settings,
        engines: Engines,
        answer: Callable[[int, Outcome], None],
        now: float,
        remember: bool = True,
        first_mode: str = EAGER,
        heir: Callable[[], "Policy | None"] = lambda: None,
    ) -> None:
        """A `first_mode` other than eager has to start without torch.

        `heir` gives another worker's policy, to take the open requests if this one cannot start an engine.
        """
        self._heir, self._share = heir, 1.0
        self._settings = settings
        self._processes = engines
        self._answer = answer
        self._remember = remember
        self._engines: dict[int, Engine] = {}
        self._numbers = itertools.count(1)
        self._suspicions: list[_Suspicion] = []
        self._crashed_precisions: dict[str, Failure] = {}
        self._warned: set[str] = set()
        self._deaths: list[float] = []
        self._failed_starts = 0
        self._start_mode = first_mode  # of the next engine that has to serve at once
        self._start_at = self._climb_at = self._began = self._lost_at = now
        self._first_start: float | None = None  # seconds
        self._slowest_step = 0.0
        self.ledger = Ledger(self._answered)
        self.ladder: CachedLadder | None = None
        self.startup_report: StartupReport | None = None
        self.info: ModelInfo | None = None  # of the engine that serves, or that served last
        self._infos: dict[str, ModelInfo] = {}  # of the modes that have their own
        self.ready = False  # it has begun to take requests
        self.fatal: Failure | None = None
        self.restarts = self.batch_tokens = 0
        self.speed: float | None = None  # the serving engine's, while it has a backlog
        self.pace: float | None = None
        self._reconcile(now)

    def engine(self, role: Role) -> Engine | None:
        return next((engine for engine in self._engines.values() if engine.role is role), None)

    @property
    def settled(self) -> bool:
        serving = self.engine(Role.SERVING)
        return bool(serving and self.ladder and serving.plan.mode == self.ladder.best)

    def is_responsive(self, now: float) -> bool:
        serving = self.engine(Role.SERVING)
        if serving is None or self.ledger.replaying:
            return False
        return serving.watch.owes_since is None or now - serving.watch.alive_at < _STALLED

    def share_cores(self, share: float, now: float) -> None:
        self._share = share
        self._reconcile(now)

    def submit(self, jobs: dict[int, Job], now: float) -> None:
        for number, job in jobs.items():
            self.ledger.add(number, job, now + self._settings.time_allowed(job.streamed)[0], now)
        self._reconcile(now)

    def cancel(self, number: int, error: RequestError, now: float) -> None:
        if (holder := self.ledger.holder(number)) is not None:
            self._processes.send(holder, Cancel(number))
        self.ledger.close(number, error, now)
        if not self.ledger:  # The engine's backlog is gone, though it has not said so yet.
            self.speed = self.pace = None

    def cancel_all(self, error: RequestError, now: float) -> None:
        for number in self.ledger.overdue(math.inf):
            self.cancel(number, error, now)

    def give_up(self, failure: Failure, now: float) -> None:
        self.fatal = self.fatal or failure
        self._reconcile(now)

    def hear(self, number: int, message: EngineMessage, now: float) -> None:
        engine = self._engines[number]
        engine.watch.alive_at = now
        match message:
            case StepResult(outcomes, tokens, speed, pace):
                if engine.role is Role.SERVING:
                    self.speed, self.pace = speed, pace
                for request, fresh in tokens.items():
                    self.ledger.extend(request, fresh)
                for request, outcome in outcomes.items():
                    self.ledger.close(request, outcome, now)
                self.ledger.survived_a_step(number, now)
                engine.watch.delivered(now, owes_more=bool(self.ledger.held_by(number)))
            case Ready():
                self._promote(engine, message, now)
            case Trying(precision):
                engine.precision, engine.cpu_before = precision, engine.cpu_seconds
            case Built(cached) if self.ladder:
                self.ladder.built(engine.plan.mode, cached)
                self._stop(engine)
            case Failure():
                self._lose(engine, message, now)
            case Exited(_, code):
                self._lose(engine, catalogue.diagnose_exit(code), now)
        self._reconcile(now)

    def tick(self, now: float) -> None:
        for number in self.ledger.overdue(now):
            limit, setting = self._settings.time_allowed(self.ledger.job(number).streamed)
            message = f"The request was not finished within {limit:g} s ({setting}). Ask for less at a time."
            self.cancel(number, RequestError(Kind.TIMEOUT, message), now)
        for engine in list(self._engines.values()):
            if engine.number in self._engines:
                self._watch(engine, now)
        self.fatal = self.fatal or self._outage(now)
        self._reconcile(now)

    def _outage(self, now: float) -> Failure | None:
        """A server that cannot get an engine has to exit, since its host's ping would go on saying that it is well."""
        if not self.ready and now - self._began > self._settings.start_timeout:
            return Failure(f"the model did not load in {self._settings.start_timeout:g} s", "Raise start_timeout.")
        limit = _LONGEST_OUTAGE * self._limits(Role.STARTING).deadline
        if self.ready and not self.engine(Role.SERVING) and now - self._lost_at > limit:
            return Failure(f"no engine could be started in {limit:.0f} s", remedies.HUNG)
        return None

    def _limits(self, role: Role) -> liveness.Limits:
        if role is Role.STARTING:
            never_had_torch = bool(self.startup_report and self.startup_report.without_torch)
            return liveness.for_start(self._settings, self._first_start, never_had_torch and self._start_mode == EAGER)
        if role is Role.TRIAL:
            return liveness.for_trial(self._settings)
        return liveness.for_step(self._settings, self._slowest_step)

    def _watch(self, engine: Engine, now: float) -> None:
        # Loading and compiling send no heartbeats, so there the use of a core is the sign of life. In a step it is
        # not, because a stuck kernel spins.
        if engine.role in (Role.STARTING, Role.TRIAL):
            cpu_seconds, _, runnable = self._processes.usage(engine.number)
            if runnable or abs(cpu_seconds - engine.cpu_seconds) > 0.015:
                engine.cpu_seconds, engine.watch.alive_at = cpu_seconds, now
            on_trial = engine.role is Role.TRIAL or engine.precision
            if on_trial and cpu_seconds - engine.cpu_before > self._settings.compile_timeout:
                cause = f"it timed out after {self._settings.compile_timeout:g} s of CPU time"
                self._lose(engine, Failure(cause, remedies.SLOW_COMPILE), now)
                return
        if failure := engine.watch.failure(self._limits(engine.role), now):
            stopped = self._processes.usage(engine.number).stopped
            self._lose(engine, dataclasses.replace(failure, outside=stopped), now, hung=True)

    def _promote(self, engine: Engine, ready: Ready, now: float) -> None:
        report, speedup = ready.startup_report, ready.speedup
        engine.watch.delivered(now, owes_more=False)
        self._slowest_step = max(self._slowest_step, ready.slowest_step)
        if self.ladder is None or (
            self.startup_report and self.startup_report.without_torch and engine.plan.needs_torch
        ):
            self._adopt(report, now - (self._lost_at if self.ladder else self._began))
        if engine.plan.mode != EAGER and self.ladder:
            self.ladder.plan_passed(engine.plan, speedup)
        if serving := self.engine(Role.SERVING):
            serving.role = Role.RETIRING
        engine.role, engine.gpu = Role.SERVING, ready.gpu
        self._failed_starts, self.batch_tokens = 0, ready.batch_tokens
        self.speed = self.pace = None
        if ready.info:
            self._infos[engine.plan.mode] = ready.info
        self.info = ready.info or report.info
        for warning in (*self.info.warnings, *report.warnings):
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        gain = f", {speedup:.2f} times as fast as eager" if speedup else ""
        log.info(
            "the model runs in the mode %s, on %s in %s%s", engine.plan.mode, report.device, self.info.precision, gain
        )

    def _adopt(self, report: StartupReport, start_seconds: float) -> None:
        self.startup_report, self._first_start = report, start_seconds
        self.ladder = CachedLadder(report, self._settings.compile, self._remember)

    def _stop(self, engine: Engine, hung: bool = False) -> None:
        del self._engines[engine.number]
        self._processes.stop(engine.number, hung)

    def _lose(self, engine: Engine, failure: Failure, now: float, hung: bool = False) -> None:
        self._stop(engine, hung)
        mode = engine.plan.mode
        if engine.role is Role.TRIAL and self.ladder:
            self.ladder.plan_failed(engine.plan, failure)
        elif engine.precision:
            log.warning("%s ended the engine, and the model is loaded again without it: %s", engine.precision, failure)
            self._crashed_precisions[engine.precision] = failure
        elif engine.role is Role.STARTING and mode != EAGER:
            if failure != NOTHING_STORED:
                log.warning("%s did not start, so an eager engine does: %s", mode, failure)
            self._start_mode = EAGER
        elif engine.role is Role.STARTING:
            # A model that has never loaded will not load next time either, unless its process was killed.
            if self._failed_starts >= len(_START_DELAYS) or not (self.startup_report or failure.outside):
                self.fatal = failure
            else:
                log.warning("an engine failed to start, and another is tried: %s", failure)
                self._start_at = now + _START_DELAYS[self._failed_starts]
                self._failed_starts += 1
        else:
            held = self.ledger.held_by(engine.number)
            log.error("the %s engine was lost with %d open requests, which are replayed: %s", mode, len(held), failure)
            if held and mode != EAGER and not failure.outside:
                self._suspicions.append(_Suspicion(mode, failure, set(held)))
            # A request that has seen a death before has to meet an eager engine, which can tell whose fault it is.
            blameless = not engine.plan.needs_torch and failure.outside and not self.ledger.replaying
            self._start_mode = mode if blameless else EAGER
            self.ledger.take_back(engine.number, mode == EAGER, failure.cause, now)
            self.restarts += 1
            if engine.role is Role.SERVING:
                self._lost_at = now
            self._deaths = [*(then for then in self._deaths if now - then < _RECENT), now]
            self._climb_at = now + min(2.0 ** min(len(self._deaths) - 1, 10), _LONGEST_CLIMB_DELAY)
            # Replays have to meet an eager engine, so one that is about to take over has to wait.
            if (trial := self.engine(Role.TRIAL)) and not trial.plan.build:
                self._stop(trial)

    def _answered(self, number: int, outcome: Outcome) -> None:
        for suspicion in [each for each in self._suspicions if number in each.requests]:
            suspicion.requests.remove(number)
            excused = not isinstance(outcome, Result) and outcome.kind.status >= 500
            if excused or not suspicion.requests:
                self._suspicions.remove(suspicion)
                if not excused and self.ladder:
                    self.ladder.drop(suspicion.mode, suspicion.failure)
        self._answer(number, outcome)

    def _start(self, plan: Plan, role: Role, now: float) -> None:
        plan = dataclasses.replace(plan, info=self._infos.get(plan.mode))
        engine = Engine(next(self._numbers), plan, role, liveness.Liveness(owes_since=now, alive_at=now))
        try:
            self._processes.start(engine.number, plan)
        except OSError as error:  # A shortage of descriptors passes, and is nobody's fault.
            log.warning("an engine could not be started, and is tried again: %s", error)
            self._start_at = self._climb_at = now + _START_DELAYS[2]
            return
        self._engines[engine.number] = engine

    def _reconcile(self, now: float) -> None:
        heir = self._heir() if self.ledger and (self.fatal or self._failed_starts) else None
        if heir and (self.fatal or heir.engine(Role.SERVING)):
            self.ledger.hand_over(heir.ledger)
            heir._reconcile(now)
        if self.fatal:
            for engine in list(self._engines.values()):
                self._stop(engine)
            self.speed = self.pace = None
            self.ledger.close_all(RequestError(Kind.UNAVAILABLE, f"The model cannot serve: {self.fatal}"), now)
            return
        for engine in list(self._engines.values()):
            if engine.role is Role.RETIRING and not self.ledger.held_by(engine.number):
                self._stop(engine)
        climbing_alone = self._climb(now)
        serving = self.engine(Role.SERVING)
        if serving is None:
            if not climbing_alone and not self.engine(Role.STARTING) and now >= self._start_at:
                plan = Plan(
                    self._start_mode,
                    self.startup_report,
                    remember=self._remember,
                    crashed_precisions=dict(self._crashed_precisions),
                    needs_torch=self._start_mode == EAGER,
                )
                self._start(plan, Role.STARTING, now)
            return
        self.ready |= self.settled or not self._settings.wait_for_compile or self._waited_enough(now)
        if serving.share != self._share:
            serving.share = self._share
            self._processes.send(serving.number, ShareCores(self._share))
        if jobs := self.ledger.assign(serving.number, now):
            serving.watch.expect(now)
            self._processes.send(serving.number, Work(jobs))

    def _waited_enough(self, now: float) -> bool:
        return now - self._began > 0.75 * self._settings.start_timeout

    def _climb(self, now: float) -> bool:
        """Keeps one trial running while a better mode is left. Returns whether the trial needs the device to itself."""
        ladder, serving, trial = self.ladder, self.engine(Role.SERVING), self.engine(Role.TRIAL)
        if ladder is None or self.startup_report is None or self.settled:
            return False
        if serving is None and self._start_mode != EAGER:
            return False
        alone = not self.startup_report.room_for_two
        if alone and (self.ready or self._waited_enough(now)):
            if trial:
                self._stop(trial)
            if self.ready:
                why, remedy = "and an engine was lost", "Restart the server to compile again."
            else:
                why, remedy = "and the time to start ran out", "Raise start_timeout, or run `safeserve check` first."
            ladder.skip_the_rest(Failure(f"the device has no room for a second engine, {why}", remedy))
        if ladder.best == EAGER:
            return False
        if alone and serving:
            self._stop(serving)
        if trial is None and (alone or (serving and now >= self._climb_at and not self.ledger.replaying)):
            plan = ladder.plan(serving.plan.mode if serving and not alone else None)
            if plan.build:
                log.info("preparing %s", plan.mode)
            self._start(plan, Role.TRIAL, now)
        return alone
