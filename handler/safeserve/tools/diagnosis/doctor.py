"""Which modes a stack can run: what the rules expect and, on this machine, what a tiny kernel did."""

import dataclasses
from dataclasses import dataclass

from safeserve.cache import store
from safeserve.core import extras, modes
from safeserve.core.errors import Failure
from safeserve.core.log import log
from safeserve.diagnostics import canary, driver, rules, stack
from safeserve.diagnostics.ladder import Ladder
from safeserve.diagnostics.stack import Stack


@dataclass(frozen=True)
class ModeCheck:
    mode: str
    works: bool
    ran: bool  # or else this is only what the rules expect
    failure: Failure | None = None
    repair: str | None = None  # the variable that it needs


@dataclass(frozen=True)
class Checkup:
    stack: Stack
    device: str
    verdicts: list[ModeCheck]
    warnings: list[Failure]


def predict(report: Stack, device: str) -> Checkup:
    obstacles = rules.obstacles(report, device)
    ladder = Ladder(device, modes.ladder(device, ()), obstacles, {}, warn=lambda _: None)
    fatal = rules.why_no_cuda(report) if device == "cuda" else None
    failures = {mode: fatal or ladder.failures.get(mode) for mode in ladder.modes}
    verdicts = [
        ModeCheck(mode, works=failure is None, ran=False, failure=failure) for mode, failure in failures.items()
    ]
    return Checkup(report, device, verdicts, [each for each in obstacles if not each.rules_out])


def examine(run: bool = True) -> Checkup:
    gpu, root = next(iter(driver.gpus()), None), store.chosen_root()
    report = stack.read(gpu, (), root, store.problem_with(root))
    device = "cuda" if gpu else "cpu"
    if not report.torch:
        return _without_torch(report, device)
    if not run:
        return predict(report, device)
    log.info("trying eager")
    eager = canary.run(modes.EAGER, "auto")
    if isinstance(eager, Failure):
        expected = predict(report, device)
        failure = expected.verdicts[-1].failure or eager
        verdicts = [ModeCheck(each.mode, False, each.mode == modes.EAGER, failure) for each in expected.verdicts]
        return dataclasses.replace(expected, verdicts=verdicts)
    expected = predict(dataclasses.replace(report, torch_archs=tuple(eager["archs"])), eager["device"])
    return dataclasses.replace(expected, verdicts=[_tried(each, expected) for each in expected.verdicts])


def _without_torch(report: Stack, device: str) -> Checkup:
    """On a CPU, native and eager still serve the native families."""
    paste = (extras.install_line(*extras.PACKAGES["torch"]),)
    lacking = Failure("torch is not installed", "That needs the extra `torch`.", paste=paste)
    verdicts = []
    for mode in modes.ladder(device, (), served=True):
        works = device == "cpu" and mode in (modes.NATIVE, modes.EAGER)
        verdicts.append(ModeCheck(mode, works, ran=False, failure=None if works else lacking))
    return Checkup(report, device, verdicts, [])


def _tried(expected: ModeCheck, checkup: Checkup) -> ModeCheck:
    """Unlike a server, doctor also tries the modes that the rules have taken off the ladder."""
    mode = expected.mode
    if mode == modes.EAGER:
        return ModeCheck(mode, works=True, ran=True)
    log.info("compiling a tiny kernel in %s", mode)
    if not isinstance(failure := canary.run(mode, checkup.device), Failure):
        return ModeCheck(mode, works=True, ran=True)
    repair = rules.repair(checkup.stack) if modes.Need.TRITON in modes.needs(mode, checkup.device) else {}
    if repair and not isinstance(canary.run(mode, checkup.device, repair), Failure):
        return ModeCheck(mode, works=True, ran=True, repair=rules.as_text(repair))
    if expected.failure:  # The rule knows this stack's numbers, so its remedy is the better one.
        failure = dataclasses.replace(
            expected.failure, cause=f"{failure.cause.rstrip('.')}. Expected, since {expected.failure.cause}"
        )
    return ModeCheck(mode, works=False, ran=True, failure=failure)
