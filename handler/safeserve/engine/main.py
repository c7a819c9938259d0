"""An engine's life: one plan, one report, then steps until the supervisor hangs up."""

import faulthandler
import gc
import importlib
from typing import Any

from safeserve.core import modes
from safeserve.core.errors import Failure, FatalError
from safeserve.diagnostics import catalogue, remedies
from safeserve.engine import loop, memory, probing
from safeserve.engine.heartbeat import Heartbeat
from safeserve.engine.threads import CoreWait, ThreadGovernor
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import Beat, Start, Trying


def import_startup(with_torch: bool) -> Any:
    """Each of the two modules has `start` and `set_threads`."""
    return importlib.import_module("safeserve.engine.startup" if with_torch else "safeserve.engine.native.startup")


def run(channel: Channel, start: Start) -> None:
    faulthandler.enable()
    plan = start.plan
    beat = Heartbeat(lambda: channel.send(Beat()))
    try:
        startup = import_startup(plan.needs_torch)
    except Exception as error:
        channel.send(catalogue.diagnose(catalogue.describe(error), remedies.TESTED_VERSIONS))
        return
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
        adjustable = ready.startup_report.threads if ready.startup_report.device == "cpu" else 1
        loop.serve(channel, scheduler, ThreadGovernor(adjustable, startup.set_threads, CoreWait()))
    except FatalError as error:
        channel.send(Failure(str(error)))
    except Exception as error:
        channel.send(probing.as_failure(error, None if plan.mode == modes.EAGER else remedies.LEAVE_OUT))
