"""Engines that are only entries in a dict, for the supervisor's policy."""

import dataclasses
import signal

from safeserve.core.errors import Failure, Kind, RequestError
from safeserve.core.jobs import Job, Result
from safeserve.core.modes import Need
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.ipc.messages import (
    NOTHING_STORED,
    Built,
    Cancel,
    Exited,
    ModelInfo,
    Ready,
    StartupReport,
    StepResult,
    Work,
)
from safeserve.supervisor.policy import Policy, Role
from safeserve.supervisor.processes import Usage


class World:
    runnable = False
    slowest_step = None

    def __init__(self, cache, device="cpu", room=True, native=None, remember=True, **chosen):
        """`native` is None for a model that the mode cannot run, or else whether its answers are stored."""
        folders = [cache / "v1/first", cache / "fallback/v1/second"]
        info = ModelInfo("text-classification", "float32", "packed", 64)
        obstacles = [Failure("it is a t5", rules_out=Need.NATIVE)] if native is None else []
        self.startup_report = StartupReport(info, device, 2, {}, obstacles, [], folders, room)
        self.plans, self.held, self.cpu, self.serving, self.stored = {}, {}, {}, set(), native
        self.started, self.answers, self.jobs, self.now = [], [], {}, 0.0
        answer, first = lambda *answer: self.answers.append(answer), "eager" if native is None else "native"
        self.policy = Policy(Settings(**chosen), self, answer, 0.0, remember, first)

    def start(self, number, plan):
        self.plans[number], self.held[number] = plan, {}
        self.started.append(plan)

    def send(self, number, message):
        assert number in self.serving, "only an engine that has passed its probe gets work"
        if isinstance(message, Work):
            self.held[number] |= message.jobs
        elif isinstance(message, Cancel):
            self.held[number].pop(message.job)

    def stop(self, number, hung=False):
        del self.plans[number], self.held[number]

    def usage(self, number):
        return Usage(self.cpu.get(number, 0), False, self.runnable)

    def number(self, role):
        return self.policy.engine(role).number

    def tell(self, number, message):
        self.policy.hear(number, message, self.now)

    def submit(self, *texts):
        jobs = {len(self.jobs) + place: Job([text], [ClassifyOptions()]) for place, text in enumerate(texts)}
        self.jobs |= jobs
        self.policy.submit(jobs, self.now)

    def leave(self, number):
        self.policy.cancel(number, RequestError(Kind.UNAVAILABLE, "The caller has left."), self.now)

    def wait(self, seconds):
        self.now += seconds
        self.policy.tick(self.now)

    def kill(self, number, by=signal.SIGKILL):
        self.tell(number, Exited(number, -by))

    def advance(self, number, most=None):
        """The engine does its next piece of work."""
        plan = self.plans[number]
        if plan.build:
            self.tell(number, Built(cached=False))
        elif number not in self.serving and plan.mode == "native" and not self.stored:
            self.tell(number, NOTHING_STORED)
        elif number not in self.serving:
            self.serving.add(number)
            self.stored = True  # An eager engine records them.
            report = self.startup_report
            if plan.mode == "native":
                report = plan.startup_report or dataclasses.replace(report, without_torch=True, room_for_two=True)
            self.tell(number, Ready(report, 2.0, *filter(None, [self.slowest_step])))
        elif any(job.texts == ["poison"] for job in self.held[number].values()):
            self.kill(number, signal.SIGSEGV)
        else:
            taken = list(self.held[number])[:most]
            self.tell(number, StepResult({each: Result(self.held[number].pop(each).texts, 1) for each in taken}))

    def settle(self):
        for _ in range(500):
            if self.policy.fatal or (self.policy.settled and not self.policy.ledger):
                return self
            for number in list(self.plans):
                if number in self.plans:
                    self.advance(number)
            self.wait(1)
        raise AssertionError("it never settled")

    @property
    def mode(self):
        return self.policy.engine(Role.SERVING).plan.mode

    @property
    def outcomes(self):
        attempts = self.policy.ladder.attempts
        return {each.mode: each.outcome for each in attempts if (each.mode, each.outcome) != ("native", "skipped")}

    def at_trial(self):
        while not self.policy.ladder:
            self.advance(self.number(Role.STARTING))
        return self
