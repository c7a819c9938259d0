"""An engine's steps, until the supervisor hangs up."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from safeserve.core.errors import RequestError
from safeserve.core.jobs import Job, Result
from safeserve.engine.speed import Speedometer
from safeserve.engine.threads import ThreadGovernor
from safeserve.engine.tokens.token_lists import asks_for_tokens
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import Cancel, Order, Ready, ShareCores, StepResult, Work


class Scheduler(Protocol):
    batch_tokens: int
    may_overflow: bool  # Then an output that is not finite is no fault of the mode's, and fails its job as NotFinite.
    full_step_tokens: float | None  # what the last step did, if it had to leave other work waiting
    shared_step_tokens: float | None  # the same, if its requests slowed each other down

    @property
    def idle(self) -> bool: ...
    def add(self, jobs: dict[int, Job]) -> None: ...
    def cancel(self, number: int) -> None: ...
    def list_tokens(self, job: Job) -> Result | RequestError: ...
    def step(self) -> StepResult:
        """Does a bounded amount of work. An exception ends the engine."""


class Started(NamedTuple):
    """An engine that has passed its probe."""

    scheduler: Scheduler
    ready: Ready
    set_threads: Callable[[int], None]


def serve(channel: Channel, scheduler: Scheduler, threads: ThreadGovernor) -> None:
    speedometer, pacer = Speedometer(), Speedometer()
    to_list: dict[int, Job] = {}  # These take turns with the steps.
    while True:
        try:
            messages: list[Order] = channel.receive(wait=scheduler.idle and not to_list)
        except EOFError:
            return
        for message in messages:
            match message:
                case Work(jobs):
                    to_list |= {number: job for number, job in jobs.items() if asks_for_tokens(job)}
                    scheduler.add({number: job for number, job in jobs.items() if number not in to_list})
                case Cancel(number):
                    to_list.pop(number, None)
                    scheduler.cancel(number)
                case ShareCores(share):
                    threads.limit_to(share)
        if to_list:
            oldest = next(iter(to_list))
            channel.send(StepResult({oldest: scheduler.list_tokens(to_list.pop(oldest))}))
        if scheduler.idle:  # Its last request was cancelled, and the supervisor still waits to hear from it.
            channel.send(StepResult({}, speed=speedometer.after_step(None, 0), pace=pacer.after_step(None, 0)))
            continue
        began = time.monotonic()
        answers = scheduler.step()
        seconds = time.monotonic() - began
        speed = speedometer.after_step(scheduler.full_step_tokens, seconds)
        pace = pacer.after_step(scheduler.shared_step_tokens, seconds)
        channel.send(dataclasses.replace(answers, speed=speed, pace=pace))
        threads.after_step(seconds)
