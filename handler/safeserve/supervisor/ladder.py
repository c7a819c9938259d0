"""Which mode to try next, and what became of each."""

import dataclasses

from safeserve.cache.store import Artifact, Verdicts
from safeserve.core import modes
from safeserve.core.log import log
from safeserve.core.modes import EAGER, Attempt, Need
from safeserve.diagnostics import remedies, rules
from safeserve.ipc.messages import Failure, Findings, Plan

_KILLS_FORGIVEN = 2


class Ladder:
    def __init__(self, findings: Findings, named: tuple[str, ...], remember: bool = True) -> None:
        self._findings = findings
        self.modes = modes.ladder(findings.device, named)
        self._attempts: dict[str, Attempt] = {}
        self._folders = list(findings.cache_folders)
        self._built: dict[str, bool] = {}  # whether each mode's artifact was already in the cache
        self._rebuilt: set[str] = set()
        self._kills = dict.fromkeys(self.modes, 0)
        for mode in self.modes:
            if isinstance(mode, modes.Untrusted):
                cause = "the model's own files name it, and importing it would run their code"
                self._close(mode, "skipped", Failure(cause, remedies.TRUST_BACKEND))
        for obstacle in findings.obstacles:
            self._rule_out(obstacle)
        self._check_storage()
        if remember and self._folders:
            self._recall(Verdicts(self._folders[0]).read())

    @property
    def best(self) -> str:
        """The highest mode that may still work."""
        return next(mode for mode in self.modes if mode == EAGER or self._is_open(mode))

    @property
    def attempts(self) -> list[Attempt]:
        tried = [self._attempts[mode] for mode in self.modes if mode in self._attempts]
        return [*tried, Attempt(EAGER, "passed", 1.0)] if self.best == EAGER else tried

    def plan(self) -> Plan:
        """The next step towards serving in the best mode."""
        mode = self.best
        folder = self._folders[0] if self._folders else None
        build = modes.compiles(mode) and mode not in self._built
        return Plan(mode, self._findings, folder, build, timed=mode not in self._attempts)

    def built(self, mode: str, cached: bool) -> None:
        self._built[mode] = cached

    def passed(self, mode: str, speedup: float | None) -> None:
        repair = (
            rules.as_text(self._findings.repair) if Need.TRITON in modes.needs(mode, self._findings.device) else None
        )
        self._attempts.setdefault(
            mode, Attempt(mode, "passed", speedup, cached=self._built.get(mode, False), repair=repair)
        )
        self._kills[mode] = 0
        self._remember(mode, None)

    def failed(self, plan: Plan, failure: Failure) -> None:
        """Where the mode may not be to blame, it stays on the ladder and is tried again."""
        mode = plan.mode
        self._kills[mode] += failure.outside
        if failure.outside and self._kills[mode] <= _KILLS_FORGIVEN:
            log.warning("%s is tried again: %s", mode, failure)
        elif failure.storage and len(self._folders) > 1:
            self._folders.pop(0)
            self._built.clear()
            log.warning("%s is tried again in %s: %s", mode, self._folders[0], failure)
        elif self._artifact_is_suspect(plan, failure):
            self._rebuilt.add(mode)
            del self._built[mode]
            self._findings = dataclasses.replace(self._findings, prebuilt=None)  # A copy would fail in the same way.
            log.warning("%s is built again, since its cached files failed: %s", mode, failure.cause)
        else:
            self._close(mode, "failed", failure)
            self._rule_out(failure, f"{mode} failed for a reason that this mode shares: ")
            if failure.lasting:
                self._remember(mode, failure)

    def drop(self, mode: str, failure: Failure) -> None:
        if self._is_open(mode):
            cause = f"it failed in service on requests that eager then answered: {failure.cause}"
            self._close(mode, "dropped", Failure(cause, remedies.LEAVE_OUT))

    def skip_the_rest(self, failure: Failure) -> None:
        while self.best != EAGER:
            self._close(self.best, "skipped", failure)

    def _artifact_is_suspect(self, plan: Plan, failure: Failure) -> bool:
        if plan.build or plan.cache_folder is None or plan.mode not in self._built or plan.mode in self._rebuilt:
            return False
        artifact = Artifact(plan.cache_folder, plan.mode, self._findings.traits.compiled_as)
        if failure.stale or (failure.lasting and self._built[plan.mode]):
            artifact.discard()
            return True
        return False

    def _is_open(self, mode: str) -> bool:
        return mode not in self._attempts or self._attempts[mode].outcome == "passed"

    def _close(self, mode: str, outcome: str, failure: Failure, cached: bool = False) -> None:
        self._attempts[mode] = Attempt(mode, outcome, None, failure.cause, failure.remedy, cached)
        log.warning("%s %s%s: %s", mode, outcome, " at an earlier start" * cached, failure)

    def _rule_out(self, failure: Failure, preamble: str = "") -> None:
        for mode in self.modes:
            needs = modes.needs(mode, self._findings.device)
            if mode == modes.AOT and self._findings.prebuilt:
                needs &= {Need.NETWORK, Need.AOT_API}  # The rest is for building it.
            if self._is_open(mode) and failure.rules_out in needs:
                self._close(mode, "skipped", dataclasses.replace(failure, cause=preamble + failure.cause))

    def _check_storage(self) -> None:
        for mode in self.modes:
            if not self._folders and modes.compiles(mode) and self._is_open(mode):
                self._close(mode, "skipped", Failure("there is no usable folder to compile in", remedies.MOVE_CACHE))

    def _remember(self, mode: str, failure: Failure | None) -> None:
        # Someone else's backend can change without changing the cache key.
        if self._folders and not modes.is_backend(mode):
            verdict = failure and [failure.cause, failure.remedy, failure.rules_out and failure.rules_out.value]
            Verdicts(self._folders[0]).write(self._verdict_name(mode), verdict)

    def _recall(self, verdicts: dict[str, list[str]]) -> None:
        for mode in self.modes:
            if self._is_open(mode) and (verdict := verdicts.get(self._verdict_name(mode))):
                cause, remedy, need = verdict
                failure = Failure(cause, f"{remedy} `safeserve check` tries it again.", Need(need) if need else None)
                self._close(mode, "failed", failure, cached=True)
                self._rule_out(failure, f"{mode} failed for a reason that this mode shares: ")

    def _verdict_name(self, mode: str) -> str:
        return f"{mode}-{self._findings.traits.compiled_as}"
