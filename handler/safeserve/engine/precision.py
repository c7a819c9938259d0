"""Tries lower precisions on the first engine's model, and remembers those that failed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from safeserve.cache.store import VerdictStore
from safeserve.core import tolerances
from safeserve.core.errors import Failure
from safeserve.core.tolerances import Deviation
from safeserve.diagnostics import catalogue
from safeserve.engine import probing
from safeserve.engine.device import Device
from safeserve.ipc.messages import PrecisionTrial

_WORTH_ROUNDING = 1.1
_TIMINGS = 3  # Converting is in place, so the two cannot take turns, and one busy second can make either look slow.


class Convertible(Protocol):
    def lower(self, precision: str) -> Deviation:
        """Converts the model, and measures it against the references."""

    def seconds(self) -> list[float]: ...

    def restore(self) -> None:
        """Converting lost bits, so the weights are read again."""


@dataclass(frozen=True)
class PrecisionChooser:
    asked: str  # the setting
    device: Device
    verdicts: VerdictStore | None = None
    remember: bool = True  # a precision that failed at an earlier start is not tried again
    crashed: Mapping[str, Failure] = field(default_factory=dict)  # precisions whose trial has ended an engine
    announce: Callable[[str | None], None] = lambda _: None  # tells the supervisor which precision is on trial
    settled: str | None = None  # the precision of the archive's compiled model, or of a native engine before this one

    def choose(
        self, model: Convertible, automatic: list[str], race: bool = True
    ) -> tuple[PrecisionTrial | None, list[PrecisionTrial]]:
        """The trial that passed, with the model left in its precision; and every trial.

        A precision that was asked for goes first, and need not be faster. Those in `automatic` must be, on a CPU.
        On a GPU they always are, and timing eager code there would measure only Python. Without `race`, the
        caller knows that they are.
        """
        asked = [self.asked] if self.asked != "auto" else []
        verdicts = self.verdicts.read() if self.verdicts else {}
        # An earlier choice is checked again but not timed again, so noise cannot change the answers between starts.
        known = self.settled or verdicts.get("precision")
        automatic = [each for each in automatic if each == known or not self.settled]
        trials: list[PrecisionTrial] = []
        baseline = functools.cache(model.seconds)
        for precision in dict.fromkeys(asked + sorted(automatic, key=lambda each: each != known)):
            name = f"precision-{precision}"
            if failure := self.crashed.get(precision):
                trial, lasting = PrecisionTrial(precision, "failed", cause=failure.cause), failure.lasting
            elif self.remember and name in verdicts:
                trial, lasting = PrecisionTrial(**verdicts[name] | {"cached": True}), True
            else:
                timed = self.device.name == "cpu" and (precision in asked or (race and precision != known))
                for _ in range(_TIMINGS):
                    trial, lasting = self._try(model, precision, baseline if timed else None)
                    if trial.outcome == "passed" or lasting or trial.speedup is None:
                        break
                    baseline.cache_clear()
            trials.append(trial)
            if self.verdicts and not trial.cached and (lasting or name in verdicts):
                self.verdicts.write(name, dataclasses.asdict(trial) if lasting else None)
            if trial.outcome == "passed":
                if self.verdicts and precision not in (*asked, known):
                    self.verdicts.write("precision", precision)
                return trial, trials
        return None, trials

    def warnings(self, trials: list[PrecisionTrial], chosen: str) -> list[str]:
        found = []
        for trial in (each for each in trials if each.precision == self.asked):
            if trial.outcome != "passed":
                again = " `safeserve check` tries it again." if trial.cached else ""
                found.append(f"{self.asked} is not used, and the model runs in {chosen}: {trial.cause}.{again}")
            elif trial.error:
                found.append(f"{self.asked} {trial.deviation}.")
        if chosen == "int8" and self.device.name == "cuda":
            found.append("On a GPU, int8 saves memory, and is likely to be slower than float16 unless Triton compiles.")
        return found

    def _try(
        self, model: Convertible, precision: str, baseline: Callable[[], list[float]] | None
    ) -> tuple[PrecisionTrial, bool]:
        """Also says whether a failure would recur."""
        self.announce(precision)  # If this kills the engine, the next is told to leave it out.
        try:
            before = baseline() if baseline else None
            deviation = model.lower(precision)
            gain = probing.speedup(before, model.seconds()) if before else None
        except Exception as error:
            if not self.device.usable():
                raise
            failure = catalogue.diagnose(catalogue.describe(error))
            trial = PrecisionTrial(precision, "failed", cause=failure.cause.rstrip("."))
            passing = catalogue.is_out_of_memory(error) or isinstance(error, OSError) or failure.storage
            lasting = failure.lasting or not passing
        else:
            allowed = tolerances.OF_PRECISION[precision]
            vectors, scores = (float(f"{each:.3g}") for each in deviation)
            trial = PrecisionTrial(precision, "passed", vectors, scores, gain)
            if lasting := not deviation.within(allowed):
                cause = f"it {deviation}, and the limits are {allowed.vectors:.1%} and {allowed.scores:g}"
                trial = dataclasses.replace(trial, outcome="failed", cause=cause)
            elif precision != self.asked and gain is not None and gain < _WORTH_ROUNDING:
                trial = dataclasses.replace(trial, outcome="failed", cause=f"it ran at only {gain:.2f} times the speed")
        self.announce(None)
        if trial.outcome != "passed":
            model.restore()
        return trial, lasting
