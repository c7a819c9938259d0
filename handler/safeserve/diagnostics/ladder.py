"""The modes to try, best first, and what became of each. The server, `doctor` and `safeserve.compile` share it."""

import dataclasses
from collections.abc import Callable, Iterable

from safeserve.core import modes
from safeserve.core.errors import Failure
from safeserve.core.log import log
from safeserve.core.modes import EAGER, Attempt, Need
from safeserve.diagnostics import remedies, rules


class Ladder:
    def __init__(
        self,
        device: str,
        names: list[str],
        obstacles: Iterable[Failure],
        repair: dict[str, str],
        warn: Callable[[str], None] = log.warning,
    ) -> None:
        """`names` ends with eager. `repair` holds the variables that the modes which use Triton are run with."""
        self.modes = names
        self.failures: dict[str, Failure] = {}
        self._device, self._repair, self._warn = device, repair, warn
        self._attempts: dict[str, Attempt] = {}
        for mode in names:
            if isinstance(mode, modes.Untrusted):
                cause = "the model's own files name it, and importing it would run their code"
                self._close(mode, "skipped", Failure(cause, remedies.TRUST_BACKEND))
        for obstacle in obstacles:
            self._rule_out(obstacle)

    @property
    def best(self) -> str:
        """The highest mode that may still work."""
        return next(mode for mode in self.modes if mode not in self.failures)

    @property
    def attempts(self) -> list[Attempt]:
        return [self._attempts[mode] for mode in self.modes if mode in self._attempts]

    def needs(self, mode: str) -> set[Need]:
        return modes.needs(mode, self._device)

    def passed(self, mode: str, speedup: float | None, cached: bool = False) -> None:
        repair = rules.as_text(self._repair) if Need.TRITON in self.needs(mode) else None
        self._attempts.setdefault(mode, Attempt(mode, "passed", speedup, cached=cached, repair=repair))

    def failed(self, mode: str, failure: Failure, cached: bool = False) -> None:
        self._close(mode, "failed", failure, cached)
        shared = f"{mode} failed for a reason that this mode shares: {failure.cause}"
        self._rule_out(dataclasses.replace(failure, cause=shared))

    def drop(self, mode: str, failure: Failure) -> None:
        """For a mode that had passed its probe."""
        if mode not in self.failures:
            cause = f"it failed in service on requests that eager then answered: {failure.cause}"
            self._close(mode, "dropped", Failure(cause, remedies.LEAVE_OUT))

    def skip_the_rest(self, failure: Failure) -> None:
        while self.best != EAGER:
            self._close(self.best, "skipped", failure)

    def _rule_out(self, failure: Failure) -> None:
        for mode in self.modes:
            if mode not in self.failures and failure.rules_out in self.needs(mode):
                self._close(mode, "skipped", failure)

    def _close(self, mode: str, outcome: str, failure: Failure, cached: bool = False) -> None:
        self.failures[mode] = failure
        self._attempts[mode] = Attempt(mode, outcome, None, failure.cause, failure.remedy, cached)
        if failure.remedy != remedies.NO_ACTION:  # The status still has it.
            self._warn(f"{mode} {outcome}{' at an earlier start' if cached else ''}: {failure}")
