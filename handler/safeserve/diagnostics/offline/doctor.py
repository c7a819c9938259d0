"""Which modes a stack can run: what the rules expect and, on this machine, what a tiny kernel did."""

import dataclasses
from dataclasses import dataclass

from safeserve.cache import store
from safeserve.core import modes
from safeserve.core.log import log
from safeserve.diagnostics import canary, driver, rules, stack
from safeserve.diagnostics.stack import Stack
from safeserve.ipc.messages import Failure


@dataclass(frozen=True)
class Verdict:
    mode: str
    works: bool
    ran: bool  # or else this is only what the rules expect
    failure: Failure | None = None
    repair: str | None = None  # the variable that it needs


@dataclass(frozen=True)
class Checkup:
    stack: Stack
    device: str
    verdicts: list[Verdict]
    warnings: list[Failure]


def predict(report: Stack, device: str) -> Checkup:
    found, fatal = rules.obstacles(report, device), rules.why_no_cuda(report) if device == "cuda" else None
    verdicts = []
    for mode in modes.ladder(device, ()):
        failure = fatal or next((each for each in found if each.rules_out in modes.needs(mode, device)), None)
        verdicts.append(Verdict(mode, failure is None, False, failure))
    return Checkup(report, device, verdicts, [each for each in found if not each.rules_out])


def examine(run: bool = True) -> Checkup:
    gpu, root = next(iter(driver.gpus()), None), store.chosen_root()
    report = stack.read(gpu, (), root, store.problem_with(root))
    device = "cuda" if gpu else "cpu"
    if not run:
        return predict(report, device)
    log.info("trying eager")
    eager = canary.run(modes.EAGER, "auto")
    if isinstance(eager, Failure):
        expected = predict(report, device)
        failure = expected.verdicts[-1].failure or eager
        verdicts = [Verdict(each.mode, False, each.mode == modes.EAGER, failure) for each in expected.verdicts]
        return dataclasses.replace(expected, verdicts=verdicts)
    expected = predict(dataclasses.replace(report, torch_archs=tuple(eager["archs"])), eager["device"])
    return dataclasses.replace(expected, verdicts=[_tried(each, expected) for each in expected.verdicts])


def _tried(expected: Verdict, checkup: Checkup) -> Verdict:
    mode = expected.mode
    if mode == modes.EAGER:
        return Verdict(mode, True, True)
    log.info("compiling a tiny kernel in %s", mode)
    if not isinstance(failure := canary.run(mode, checkup.device), Failure):
        return Verdict(mode, True, True)
    repair = rules.repair(checkup.stack) if modes.Need.TRITON in modes.needs(mode, checkup.device) else {}
    if repair and not isinstance(canary.run(mode, checkup.device, repair), Failure):
        return Verdict(mode, True, True, repair=rules.as_text(repair))
    if expected.failure:  # The rule knows this stack's numbers, so its remedy is the better one.
        failure = dataclasses.replace(
            expected.failure, cause=f"{failure.cause.rstrip('.')}. Expected, since {expected.failure.cause}"
        )
    return Verdict(mode, False, True, failure)
