"""An engine's steps, until the supervisor hangs up."""

import dataclasses
import time
from typing import Protocol

from safeserve.core.jobs import Job
from safeserve.engine.speed import Speedometer
from safeserve.engine.threads import ThreadGovernor
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import Cancel, StepResult, Work


class Scheduler(Protocol):
    full_step_tokens: float | None  # what the last step did, if it had to leave other work waiting

    @property
    def idle(self) -> bool: ...
    def add(self, jobs: dict[int, Job]) -> None: ...
    def cancel(self, number: int) -> None: ...
    def step(self) -> StepResult:
        """Does a bounded amount of work. An exception ends the engine."""


def serve(channel: Channel, scheduler: Scheduler, threads: ThreadGovernor) -> None:
    speedometer = Speedometer()
    while True:
        try:
            messages: list[Work | Cancel] = channel.receive(wait=scheduler.idle)
        except EOFError:
            return
        for message in messages:
            match message:
                case Work(jobs):
                    scheduler.add(jobs)
                case Cancel(number):
                    scheduler.cancel(number)
        if scheduler.idle:  # Its last request was cancelled, and the supervisor still waits to hear from it.
            channel.send(StepResult({}, speed=speedometer.after_step(None, 0)))
            continue
        began = time.monotonic()
        answers = scheduler.step()
        seconds = time.monotonic() - began
        channel.send(dataclasses.replace(answers, speed=speedometer.after_step(scheduler.full_step_tokens, seconds)))
        threads.after_step(seconds)
