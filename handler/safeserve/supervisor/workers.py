"""A model's workers. Each has its own engines, ladder and ledger, so the loss of one holds up no other."""

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from safeserve.cache import prebuilt, store
from safeserve.checkpoint import folder, identity
from safeserve.core import extras, modes
from safeserve.core.errors import Failure
from safeserve.core.jobs import Job
from safeserve.core.log import log
from safeserve.core.options import SamplingParams
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.ledger import Outcome
from safeserve.supervisor.policy import Policy, Role
from safeserve.supervisor.processes import Processes


def worker_count(settings: Settings) -> int:
    """Unless it is set, one for each GPU. On a CPU, one engine's threads take all the cores."""
    return settings.workers or (1 if settings.device == "cpu" or settings.is_spread else max(1, len(driver.gpus())))


def _may_start_natively(model: ModelSpec) -> bool:
    """Whether the stock model's answers seem to be stored. Otherwise an eager engine has to record them first."""
    if model.settings.device == "cuda" or modes.ladder("cpu", model.settings.compile, served=True)[0] != modes.NATIVE:
        return False
    if not extras.has_torch():  # It records NumPy's answers itself.
        return True
    try:
        checkpoint = folder.inspect(model.folder)
        entry = Path(store.FORMAT, identity.glance(checkpoint))
        roots = store.chosen_root(model.settings.cache_dir), store.fallback_root()
        return any(map(os.path.isdir, (checkpoint.code / prebuilt.NATIVE_FOLDER, *(root / entry for root in roots))))
    except Exception:  # The engine meets the same error, and reports it.
        return False


class Worker(NamedTuple):
    processes: Processes
    policy: Policy


class Workers:
    def __init__(
        self, model: ModelSpec, count: int, answer: Callable[[int, Outcome], None], now: float, remember: bool
    ) -> None:
        self._model, self._count, self._answer, self._remember = model, count, answer, remember
        self._workers: list[Worker] = []
        self._lost: set[int] = set()
        self._start(model, now)
        self.first = self._workers[0].policy

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    @property
    def policies(self) -> list[Policy]:
        return [worker.policy for worker in self._workers]

    @property
    def leader(self) -> Worker:
        """The one that speaks for the model. It has failed only if all those that ever served have."""
        working = [each for each in self._workers if each.policy.ready and not each.policy.fatal]
        serving = [each for each in working if each.policy.engine(Role.SERVING)]
        return (serving or working or self._workers)[0]

    @property
    def settled(self) -> bool:
        left = [policy for policy in self.policies if not policy.fatal]
        return len(self._workers) == self._count and bool(left) and all(policy.settled for policy in left)

    def choose(self, job: Job, now: float) -> Policy:
        """The least busy, of those that are getting on. Prompts that share a prefix go where it is cached."""
        if self._count == 1:
            return self.first
        serving = [policy for policy in self.policies if policy.ready and policy.engine(Role.SERVING)]
        able = [policy for policy in serving if policy.is_responsive(now)] or serving or [self.leader.policy]
        if job.options and isinstance(options := job.options[0], SamplingParams) and options.cache_key:
            return able[zlib.crc32(options.cache_key.encode(errors="replace")) % len(able)]
        return min(able, key=lambda policy: len(policy.ledger))

    def tend(self, now: float) -> None:
        """Starts the others once the first has filled the cache for them, and keeps them to its files."""
        if not (report := self.first.startup_report):
            return
        # A GPU should not be idle while another compiles.
        if len(self._workers) < self._count and self.first.ready and (self.first.settled or report.device == "cuda"):
            gpus = max(1, len(driver.gpus())) if report.device == "cuda" else 1
            for place in range(1, self._count):
                self._start(dataclasses.replace(self._model, gpu=(self._model.gpu + place) % gpus), now)
        for place, policy in enumerate(self.policies):
            if policy.startup_report and policy.startup_report.identity.version != report.identity.version:
                policy.give_up(Failure("the model's files have changed since the first worker read them"), now)
            if policy.fatal and place not in self._lost and not self.leader.policy.fatal:
                self._lost.add(place)
                log.error("worker %d cannot serve, and the others take its requests: %s", place, policy.fatal)

    def _start(self, model: ModelSpec, now: float) -> None:
        settings, processes = model.settings, Processes(model)
        first_mode = modes.NATIVE if _may_start_natively(model) else modes.EAGER
        policy = Policy(settings, processes, self._answer, now, self._remember, first_mode, self._heir)
        if self._workers:
            policy.ledger.share_refusals_with(self.first.ledger)
        self._workers.append(Worker(processes, policy))

    def _heir(self) -> Policy | None:
        policy = self.leader.policy
        return None if policy.fatal else policy
