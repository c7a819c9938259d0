"""An engine's life: one plan, one report, then steps until the supervisor hangs up."""

import dataclasses
import faulthandler
import gc
import importlib
from collections.abc import Callable

from safeserve.core import extras, modes
from safeserve.core.errors import Failure, FatalError
from safeserve.diagnostics import catalogue, remedies
from safeserve.engine import loop, memory, probing
from safeserve.engine.heartbeat import Heartbeat
from safeserve.engine.native import stand_in
from safeserve.engine.native import startup as native
from safeserve.engine.threads import CoreWait, ThreadGovernor
from safeserve.engine.widening import WideningScheduler, report_for_copy
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import Beat, ModelSpec, Plan, Start, Trying


def start_engine(
    model: ModelSpec, plan: Plan, beat: Callable[[], None], announce: Callable[[str | None], None] = lambda _: None
) -> loop.Started:
    """`announce` is told of each precision that the stock model tries."""
    started = _start_mode(model, plan, beat, announce)
    report = started.ready.startup_report
    info = started.ready.info or report.info
    if "float16" not in (info.precision, info.loaded_as) or model.settings.is_spread:
        return started

    def start_wide() -> loop.Scheduler:
        return _start_mode(model, Plan(modes.EAGER, report_for_copy(model, report)), beat, announce).scheduler

    return started._replace(scheduler=WideningScheduler(started.scheduler, start_wide))


def _start_mode(
    model: ModelSpec, plan: Plan, beat: Callable[[], None], announce: Callable[[str | None], None]
) -> loop.Started:
    if plan.mode == modes.NATIVE:
        return native.start(model, plan, beat)
    if not extras.has_torch():
        return stand_in.for_torch(model, plan.startup_report, beat)
    from safeserve.engine.stock import startup as stock

    try:
        return stock.start(model, plan, beat, announce)
    except Exception:
        if plan.mode == modes.EAGER and (started := stand_in.for_transformers(model, plan.startup_report, beat)):
            return started
        raise


def import_startup(with_torch: bool) -> None:
    if with_torch and extras.has_torch():
        importlib.import_module("safeserve.engine.stock.startup")


def run(channel: Channel, start: Start) -> None:
    faulthandler.enable()
    plan = start.plan
    beat = Heartbeat(lambda: channel.send(Beat()))
    try:
        import_startup(plan.needs_torch)
    except Exception as error:
        channel.send(catalogue.diagnose(catalogue.describe(error), remedies.TESTED_VERSIONS))
        return
    try:
        if plan.build:
            from safeserve.engine.stock.startup import build

            channel.send(build(start.model, plan, beat))
            return
        scheduler, ready, set_threads = start_engine(start.model, plan, beat, lambda name: channel.send(Trying(name)))
        memory.give_back()
        gc.freeze()  # A full collection would otherwise walk torch and transformers in the middle of a request.
        channel.send(dataclasses.replace(ready, batch_tokens=scheduler.batch_tokens))
        # torch.compile's code is tied to its number of threads, and runs eagerly with fewer. On a CPU that is still
        # much quicker than threads that wait for each other.
        adjustable = ready.startup_report.threads if ready.startup_report.device == "cpu" else 1
        loop.serve(channel, scheduler, ThreadGovernor(adjustable, set_threads, CoreWait()))
    except FatalError as error:
        channel.send(Failure(str(error)))
    except Exception as error:
        channel.send(probing.as_failure(error, None if plan.mode == modes.EAGER else remedies.LEAVE_OUT))
