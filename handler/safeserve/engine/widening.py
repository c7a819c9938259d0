"""A way out of float16's narrow range. A job that overflows is run again by a copy of the model in float32.

The copy is loaded at the first overflow, on a thread, so the other jobs go on meanwhile. It runs eagerly, beside the
mode that serves, and on the CPU if the GPU has no room for it.
"""

import concurrent.futures
import dataclasses
import math
from collections.abc import Callable

from safeserve.checkpoint import folder
from safeserve.core import machine
from safeserve.core.errors import Kind, NotFinite, RequestError
from safeserve.core.jobs import GeneratedToken, Job, Result
from safeserve.core.log import log
from safeserve.diagnostics import catalogue
from safeserve.engine.loop import Scheduler
from safeserve.ipc.messages import ModelSpec, StartupReport, StepResult

_ROOM = 1.5  # times the weights, for the copy's activations and KV cache
_PATIENCE = 0.01  # seconds that a step waits for the copy, when it has nothing else to do


def report_for_copy(model: ModelSpec, report: StartupReport) -> StartupReport:
    """What an engine would follow to run the same model in float32. Raises MemoryError."""
    from safeserve.engine.device import open_device

    needed = _ROOM * 4 * sum(map(math.prod, folder.inspect(model.folder).weights.shapes.values()))
    fits_device = open_device(report.device, model.gpu, lambda: None).free_memory() > needed
    if machine.free_memory() < needed:  # They pass through it on the way to a GPU.
        raise MemoryError(f"it needs {needed / 2**30:.1f} GiB")
    if budgets := report.info.budgets:
        longest = budgets.max_input_tokens + budgets.max_total_tokens
        budgets = dataclasses.replace(budgets, max_batch_total_tokens=min(budgets.max_batch_total_tokens, 4 * longest))
    info = dataclasses.replace(report.info, precision="float32", loaded_as="float32", budgets=budgets)
    return dataclasses.replace(report, info=info, device=report.device if fits_device else "cpu", backend=None)


class WideningScheduler:
    may_overflow = False

    def __init__(self, narrow: Scheduler, start_wide: Callable[[], Scheduler]) -> None:
        narrow.may_overflow = True
        self._narrow, self._start_wide = narrow, start_wide
        self._wide: Scheduler | None = None
        self._loading: concurrent.futures.Future[Scheduler] | None = None
        self._jobs: dict[int, Job] = {}  # those that `narrow` has
        self._generated: dict[int, list[GeneratedToken]] = {}  # for those
        self._overflowed: dict[int, Job] = {}  # They wait for the copy.
        self.batch_tokens = narrow.batch_tokens
        self.full_step_tokens: float | None = None
        self.shared_step_tokens: float | None = None

    @property
    def idle(self) -> bool:
        return self._narrow.idle and not self._overflowed and (self._wide is None or self._wide.idle)

    def add(self, jobs: dict[int, Job]) -> None:
        self._jobs |= jobs
        self._narrow.add(jobs)

    def cancel(self, number: int) -> None:
        for held in (self._jobs, self._generated, self._overflowed):
            held.pop(number, None)
        self._narrow.cancel(number)
        if self._wide:
            self._wide.cancel(number)

    def list_tokens(self, job: Job) -> Result | RequestError:
        return self._narrow.list_tokens(job)

    def step(self) -> StepResult:
        results = [self._step_narrow(), self._hand_over()]
        if self._wide and not self._wide.idle:
            results.append(self._wide.step())
        joined = StepResult({})
        for result in results:
            joined.outcomes.update(result.outcomes)
            for number, fresh in result.tokens.items():
                joined.tokens.setdefault(number, []).extend(fresh)
        return joined

    def _step_narrow(self) -> StepResult:
        self.full_step_tokens = self.shared_step_tokens = None
        if self._narrow.idle:
            return StepResult({})
        result = self._narrow.step()
        self.full_step_tokens, self.shared_step_tokens = self._narrow.full_step_tokens, self._narrow.shared_step_tokens
        for number, fresh in result.tokens.items():
            self._generated.setdefault(number, []).extend(fresh)
        for number, outcome in list(result.outcomes.items()):
            job, generated = self._jobs.pop(number), self._generated.pop(number, [])
            if isinstance(outcome, NotFinite):
                del result.outcomes[number]
                self._overflowed[number] = job._replace(resume=(*job.resume, *generated))
        return result

    def _hand_over(self) -> StepResult:
        """Gives the copy the jobs that wait for it, or fails them if it cannot be loaded."""
        if self._overflowed and not self._wide:
            if not self._loading:
                log.warning("a text overflows float16, so a copy in float32 is loaded to answer such requests")
                self._loading = concurrent.futures.ThreadPoolExecutor(1).submit(self._start_wide)
            if not concurrent.futures.wait([self._loading], _PATIENCE if self._narrow.idle else 0).done:
                return StepResult({})
            loaded, self._loading = self._loading, None
            if error := loaded.exception():
                return self._fail_waiting(catalogue.diagnose(catalogue.describe(error)).cause)
            self._wide = loaded.result()
        if self._overflowed and self._wide:
            self._wide.add(self._overflowed)
            self._overflowed = {}
        return StepResult({})

    def _fail_waiting(self, cause: str) -> StepResult:
        message = (
            f"A text overflows float16, and no copy in float32 could be loaded ({cause}). Set precision to bfloat16."
        )
        failed, self._overflowed = self._overflowed, {}
        return StepResult({number: RequestError(Kind.MODEL_FAILED, message) for number in failed})
