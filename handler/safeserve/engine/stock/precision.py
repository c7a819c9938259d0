"""Tries lower precisions on the first engine's model, and remembers those that failed."""

import dataclasses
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


class Convertible(Protocol):
    def lower(self, precision: str) -> Deviation:
        """Converts the model, and measures it against the references."""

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
    settled: str | None = None  # the precision of the archive's compiled model

    def choose(self, model: Convertible, automatic: list[str]) -> tuple[PrecisionTrial | None, list[PrecisionTrial]]:
        """The first trial that passed, with the model left in its precision; and every trial.

        A precision that was asked for goes first. Nothing is timed, so every start makes the same choice.
        """
        asked = [self.asked] if self.asked != "auto" else []
        verdicts = self.verdicts.read() if self.verdicts else {}
        automatic = [each for each in automatic if self.settled in (None, each)]
        trials: list[PrecisionTrial] = []
        for precision in dict.fromkeys(asked + automatic):
            name = f"precision-{precision}"
            if failure := self.crashed.get(precision):
                trial, lasting = PrecisionTrial(precision, "failed", cause=failure.cause), failure.lasting
            elif self.remember and name in verdicts:
                trial, lasting = PrecisionTrial(**verdicts[name] | {"cached": True}), True
            else:
                trial, lasting = self._try(model, precision)
            trials.append(trial)
            if self.verdicts and not trial.cached and (lasting or name in verdicts):
                self.verdicts.write(name, dataclasses.asdict(trial) if lasting else None)
            if trial.outcome == "passed":
                return trial, trials
        return None, trials

    def warnings(self, trials: list[PrecisionTrial], chosen: str) -> list[str]:
        found = probing.precision_warnings(self.asked, trials, chosen)
        if chosen == "int8" and self.device.name == "cuda":
            found.append("On a GPU, int8 saves memory, and is likely to be slower than float16 unless Triton compiles.")
        return found

    def _try(self, model: Convertible, precision: str) -> tuple[PrecisionTrial, bool]:
        """Also says whether a failure would recur."""
        self.announce(precision)  # If this kills the engine, the next is told to leave it out.
        try:
            deviation = model.lower(precision)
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
            trial = PrecisionTrial(precision, "passed", vectors, scores)
            if lasting := not deviation.within(allowed):
                cause = f"it {deviation}, and the limits are {allowed.vectors:.1%} and {allowed.scores:g}"
                trial = dataclasses.replace(trial, outcome="failed", cause=cause)
        self.announce(None)
        if trial.outcome != "passed":
            model.restore()
        return trial, lasting
