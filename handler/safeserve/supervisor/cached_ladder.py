"""The server's ladder. Each mode is first built into the cache, and failures are remembered between starts."""

import dataclasses

from safeserve.cache.store import Artifact, VerdictStore, problem_with
from safeserve.core import modes
from safeserve.core.errors import Failure
from safeserve.core.log import log
from safeserve.core.modes import CUDA_GRAPHS, EAGER, Attempt, Need
from safeserve.diagnostics import remedies
from safeserve.diagnostics.ladder import Ladder
from safeserve.ipc.messages import Plan, StartupReport

_KILLS_FORGIVEN = 2


class CachedLadder(Ladder):
    def __init__(self, report: StartupReport, named: tuple[str, ...], remember: bool = True) -> None:
        self._report, self._named = report, named
        names = modes.ladder(report.device, named, served=True)
        super().__init__(report.device, names, report.obstacles, report.repair)
        self._folders = list(report.cache_folders)
        self._built: dict[str, bool] = {}  # whether each mode's artifact was already in the cache
        self._rebuilt: set[str] = set()
        self._kills = dict.fromkeys(self.modes, 0)
        if report.without_torch:
            self.built(modes.NATIVE, cached=report.info.proof == modes.STOCK_PROOF)
        elif not self._folders:
            self._skip_what_compiles()
        elif remember:
            self._recall(VerdictStore(self._folders[0]).read())

    @property
    def attempts(self) -> list[Attempt]:
        """Eager has a probe of its own here, so it is listed once the server has settled on it."""
        return [*super().attempts, Attempt(EAGER, "passed", 1.0)] if self.best == EAGER else super().attempts

    def needs(self, mode: str) -> set[Need]:
        if mode == modes.AOT and self._report.prebuilt:
            return {Need.NETWORK, Need.AOT_API}  # The rest is for building it.
        return super().needs(mode)

    def plan(self, serving: str | None) -> Plan:
        """The next step towards the best mode. Capturing takes seconds, so graphs serve while that mode compiles."""
        mode, folder = self.best, self._folders[0] if self._folders else None
        if serving == EAGER and modes.compiles(mode) and CUDA_GRAPHS in self.modes and CUDA_GRAPHS not in self.failures:
            mode = CUDA_GRAPHS
        build = modes.compiles(mode) and mode not in self._built
        to_beat = self._attempts[CUDA_GRAPHS].speedup if serving == CUDA_GRAPHS and mode not in self._named else None
        needs_torch = mode != modes.NATIVE or self._report.backend is modes.Backend.TORCH
        timed = mode not in self._attempts
        return Plan(mode, self._report, folder, build, timed, to_beat=to_beat or 1.0, needs_torch=needs_torch)

    def built(self, mode: str, cached: bool) -> None:
        self._built[mode] = cached

    def plan_passed(self, plan: Plan, speedup: float | None) -> None:
        self.passed(plan.mode, speedup, cached=self._built.get(plan.mode, False))
        self._kills[plan.mode] = 0
        self._remember(plan.mode, None)

    def plan_failed(self, plan: Plan, failure: Failure) -> None:
        """Where the mode may not be to blame, it stays on the ladder and is tried again."""
        mode = plan.mode
        if failure.outside and self._kills[mode] < _KILLS_FORGIVEN:
            self._kills[mode] += 1
            log.warning("%s is tried again: %s", mode, failure)
        elif failure.storage and len(self._folders) > 1 and not problem_with(self._folders[1].parents[1]):
            self._folders.pop(0)
            self._built.clear()
            log.warning("%s is tried again in %s: %s", mode, self._folders[0], failure)
        elif artifact := self._suspect_artifact(plan, failure):
            artifact.discard()
            self._rebuilt.add(mode)
            del self._built[mode]
            self._report = dataclasses.replace(self._report, prebuilt=None)  # A copy would fail in the same way.
            log.warning("%s is built again, since its cached files failed: %s", mode, failure.cause)
        else:
            self.failed(mode, failure)
            if failure.lasting:
                self._remember(mode, failure)

    def _suspect_artifact(self, plan: Plan, failure: Failure) -> Artifact | None:
        if plan.build or plan.cache_folder is None or plan.mode not in self._built or plan.mode in self._rebuilt:
            return None
        if failure.stale or (failure.lasting and self._built[plan.mode]):
            return Artifact(plan.cache_folder, plan.mode, self._report.info.compiled_as)
        return None

    def _skip_what_compiles(self) -> None:
        for mode in self.modes:
            if modes.compiles(mode) and mode not in self.failures:
                self._close(mode, "skipped", Failure("there is no usable folder to compile in", remedies.MOVE_CACHE))

    def _remember(self, mode: str, failure: Failure | None) -> None:
        # Someone else's backend can change without changing the cache key.
        if self._folders and not modes.is_backend(mode):
            verdict = failure and [failure.cause, failure.remedy, failure.rules_out and failure.rules_out.value]
            VerdictStore(self._folders[0]).write(self._verdict_name(mode), verdict)

    def _recall(self, verdicts: dict[str, list[str]]) -> None:
        for mode in self.modes:
            if mode not in self.failures and (verdict := verdicts.get(self._verdict_name(mode))):
                cause, remedy, need = verdict
                failure = Failure(cause, f"{remedy} `safeserve check` tries it again.", Need(need) if need else None)
                self.failed(mode, failure, cached=True)

    def _verdict_name(self, mode: str) -> str:
        return f"{mode}-{self._report.info.compiled_as}"
