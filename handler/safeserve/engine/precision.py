"""Tries lower precisions on the first engine's model, and remembers those that failed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from safeserve.diagnostics import catalogue
from safeserve.engine import probing
from safeserve.engine.interface import Setup
from safeserve.ipc.messages import PrecisionTrial

_WORTH_ROUNDING = 1.1
_TIMINGS = 3  # Converting is in place, so the two cannot take turns, and one busy second can make either look slow.


class Error(NamedTuple):
    vectors: float  # relative distance; 0.045 is a cosine of 0.999
    scores: float

    def within(self, allowed: "Error") -> bool:
        return self.vectors <= allowed.vectors and self.scores <= allowed.scores

    def __str__(self) -> str:
        return f"moves the output by {self.vectors:.2%} and the scores by {self.scores:.2g}"


EXACT = Error(0.002, 0.002)  # float32 against float32
ROUNDED = Error(0.045, 0.02)
COARSE = Error(0.2, 0.15)  # int8, which has to be asked for


class Subject(Protocol):
    def lower(self, precision: str) -> Error:
        """Converts the model, and measures it against the references."""

    def seconds(self) -> list[float]: ...

    def restore(self) -> None:
        """Converting lost bits, so the weights are read again."""


def choose(subject: Subject, setup: Setup, automatic: list[str]) -> tuple[PrecisionTrial | None, list[PrecisionTrial]]:
    """The trial that passed, with the model left in its precision; and every trial.

    An integer precision that was asked for goes first, and need not be faster. Those in `automatic` must be.
    """
    asked = [setup.settings.precision] if setup.settings.precision != "auto" else []
    verdicts = setup.verdicts.read() if setup.verdicts else {}
    # An earlier choice is checked again but not timed again, so noise cannot change the answers between starts.
    known = setup.prebuilt.precision if setup.prebuilt else verdicts.get("precision")
    automatic = [each for each in automatic if each == known or not setup.prebuilt]
    candidates = dict.fromkeys(asked + sorted(automatic, key=lambda each: each != known))
    trials: list[PrecisionTrial] = []
    baseline = functools.cache(subject.seconds)
    for precision in candidates:
        name = f"precision-{precision}"
        if failure := setup.spoiled.get(precision):
            trial, lasting = PrecisionTrial(precision, "failed", cause=failure.cause), failure.lasting
        elif setup.remember and name in verdicts:
            trial, lasting = PrecisionTrial(**verdicts[name] | {"cached": True}), True
        else:
            timed = precision in asked or precision != known
            for _ in range(_TIMINGS):
                trial, lasting = _try(subject, setup, precision, baseline if timed else None, precision in asked)
                if trial.outcome == "passed" or lasting or trial.speedup is None:
                    break
                baseline.cache_clear()
        trials.append(trial)
        if setup.verdicts and not trial.cached and (lasting or name in verdicts):
            setup.verdicts.write(name, dataclasses.asdict(trial) if lasting else None)
        if trial.outcome == "passed":
            if setup.verdicts and precision not in (*asked, known):
                setup.verdicts.write("precision", precision)
            return trial, trials
    return None, trials


def warnings(trials: list[PrecisionTrial], asked: str, chosen: str) -> list[str]:
    found = []
    for trial in (each for each in trials if each.precision == asked):
        if trial.outcome != "passed":
            again = " `safeserve check` tries it again." * trial.cached
            found.append(f"{asked} is not used, and the model runs in {chosen}: {trial.cause}.{again}")
        elif trial.error and trial.score_error is not None:
            found.append(f"{asked} {Error(trial.error, trial.score_error)}.")
    return found


def _try(
    subject: Subject, setup: Setup, precision: str, baseline: Callable[[], list[float]] | None, asked: bool
) -> tuple[PrecisionTrial, bool]:
    """Also says whether a failure would recur."""
    setup.announce(precision)  # If this kills the engine, the next is told to leave it out.
    try:
        before = baseline() if baseline else None
        error = subject.lower(precision)
        gain = probing.speedup(before, subject.seconds()) if before else None
    except Exception as raised:
        if not setup.device.usable():
            raise
        failure = catalogue.diagnose(catalogue.describe(raised))
        trial, lasting = PrecisionTrial(precision, "failed", cause=failure.cause.rstrip(".")), failure.lasting
        lasting |= not catalogue.is_out_of_memory(raised) and not isinstance(raised, OSError) and not failure.storage
    else:
        allowed = COARSE if precision == "int8" else ROUNDED
        trial = PrecisionTrial(precision, "passed", float(f"{error.vectors:.3g}"), float(f"{error.scores:.3g}"), gain)
        if lasting := not error.within(allowed):
            cause = f"it {error}, and the limits are {allowed.vectors:.1%} and {allowed.scores:g}"
            trial = dataclasses.replace(trial, outcome="failed", cause=cause)
        elif not asked and gain is not None and gain < _WORTH_ROUNDING:
            trial = dataclasses.replace(trial, outcome="failed", cause=f"it ran at only {gain:.2f} times the speed")
    setup.announce(None)
    if trial.outcome != "passed":
        subject.restore()
    return trial, lasting
