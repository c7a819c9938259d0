"""An engine's life: one plan, one report, then steps until the supervisor hangs up."""

import dataclasses
import faulthandler
import gc
import time

import torch

from safeserve.core import modes
from safeserve.core.errors import Failure, FatalError
from safeserve.diagnostics import remedies
from safeserve.engine import memory, probing, startup
from safeserve.engine.heartbeat import Heartbeat
from safeserve.engine.interface import Scheduler
from safeserve.engine.speed import Speedometer
from safeserve.engine.threads import CoreWait, ThreadGovernor
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import Beat, Cancel, Start, StepResult, Trying, Work


def run(channel: Channel, start: Start) -> None:
    faulthandler.enable()
    plan = start.plan
    beat = Heartbeat(lambda: channel.send(Beat()))
    try:
        if plan.build:
            channel.send(startup.build(start.model, plan, beat))
            return
        scheduler, ready = startup.start(start.model, plan, beat, lambda name: channel.send(Trying(name)))
        memory.give_back()
        gc.freeze()  # A full collection would otherwise walk torch and transformers in the middle of a request.
        channel.send(ready)
        # torch.compile's code is tied to its number of threads, and runs eagerly with fewer. On a CPU that is still
        # much quicker than threads that wait for each other.
        adjustable = torch.get_num_threads() if ready.startup_report.device == "cpu" else 1
        serve(channel, scheduler, ThreadGovernor(adjustable, torch.set_num_threads, CoreWait()))
    except FatalError as error:
        channel.send(Failure(str(error)))
    except Exception as error:
        channel.send(probing.as_failure(error, None if plan.mode == modes.EAGER else remedies.LEAVE_OUT))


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
