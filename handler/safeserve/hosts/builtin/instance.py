"""A version that is in memory: its supervisor, its service, and how it is being used."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable

from safeserve.hosts.builtin.version import Version
from safeserve.service.service import Service
from safeserve.supervisor.supervisor import Status, Supervisor

BUSY = 429  # the status of a refusal for lack of room
POLL = 0.02
_WARM_UP = 20.0  # seconds in which a model that has answered may look for a faster mode undisturbed
_LONGEST_PAUSE = 5.0  # without an engine, before the model counts as unable to serve


class Instance:
    """Only the event loop uses it, apart from `_observe` and `measure`."""

    service: Service  # once it has started

    def __init__(self, version: Version, reserved: int, groups: list[list[int]], is_wanted: Callable[[], bool]) -> None:
        """`reserved` stands for its memory until it has settled. `is_wanted` says whether anyone waits for it.

        `groups` has the GPUs of each of its workers.
        """
        self.version, self.groups = version, groups
        self.gpus = [gpu for group in groups for gpu in group]
        self.open_requests = 0
        self.used_at = self._served_at = time.monotonic()
        self.retired = self.closed = False
        self._waits, self._share = True, 1.0
        self.status: Status = {}
        self._answered_at = self._settled_at = math.inf
        self._reserved, self._measured, self._measured_at = reserved, 0, 0.0
        self._is_wanted = is_wanted
        self._restarts_before = version.status.get("restarts", 0)
        self._closing: asyncio.Task[None] | None = None
        first_group = groups[0][0] // len(groups[0]) if groups else 0
        spec = dataclasses.replace(version.spec, gpu=first_group)
        self._supervisor = Supervisor(spec, self._observe, workers=version.settings.workers)

    async def start(self, add_to_status: Callable[[Status], Status]) -> None:
        """Returns once the model has answered, or raises FatalError."""
        version = self.version

        def describe(status: Status) -> Status:
            return add_to_status(self._with_earlier_restarts(status))

        parts = self._supervisor, version.settings, version.metrics, version.hooks, describe, BUSY
        self.service = await asyncio.to_thread(Service, *parts, files_version=version.files_version)
        version.files_version = self._supervisor.files_version
        self._answered_at = self.used_at = time.monotonic()
        self._observe(self._supervisor.status())

    def _with_earlier_restarts(self, status: Status) -> Status:
        return status | {"restarts": status["restarts"] + self._restarts_before}

    def _observe(self, status: Status) -> None:
        self.status = self.version.status = self._with_earlier_restarts(status)
        if status["mode"]:
            self._served_at, self.version.gpu_memory = time.monotonic(), status["gpu_memory"]
        self._settled_at = min(self._settled_at, time.monotonic()) if status["settled"] else math.inf

    @property
    def error(self) -> str | None:
        return self.status.get("error")

    @property
    def can_serve(self) -> bool:
        if self.version.hook_lane and self.version.hook_lane.busy_for > self.version.settings.hang_timeout:
            return False
        return not self.error and time.monotonic() - self._served_at < _LONGEST_PAUSE

    @property
    def warming_up(self) -> bool:
        if self.retired or self.error:
            return False
        since_answer = time.monotonic() - self._answered_at
        return since_answer < 0 or (not self.status["settled"] and since_answer < _WARM_UP)

    @property
    def idle(self) -> bool:
        return not (self.retired or self.open_requests or self.warming_up or self._is_wanted())

    @property
    def memory(self) -> int:
        """In bytes. A faster mode that is being built needs room, whatever its processes hold at this moment."""
        return self._measured if self._measured_at > self._settled_at else max(self._measured, self._reserved)

    @property
    def is_guessed(self) -> bool:
        """Whether it has settled since it was last measured."""
        return self._measured_at <= self._settled_at < math.inf

    @property
    def needs_measuring(self) -> bool:
        """Memory changes with work, and for a moment after settling, when torch's processes leave."""
        return bool(self.open_requests) or self._measured_at < max(self.used_at, self._settled_at + 2)

    def share_cores(self, share: float) -> None:
        if share != self._share:
            self._share = share
            self._supervisor.share_cores(share)

    def end_request(self) -> None:
        self.open_requests -= 1
        self.used_at = time.monotonic()

    def measure(self) -> None:
        began = time.monotonic()
        measured = self._supervisor.memory()
        if not self.retired:
            self._measured, self._measured_at = measured, began
            if began > self._settled_at:
                self.version.memory = measured

    def retire(self, wait: bool = True) -> "asyncio.Future[None]":
        """It gets no new requests. Its processes end once the open ones are answered, or without `wait` at once."""
        self.retired, self._waits = True, wait and self._waits
        self._closing = self._closing or asyncio.create_task(self._close())
        return asyncio.shield(self._closing)

    async def _close(self) -> None:
        while self.open_requests and self._waits:
            await asyncio.sleep(POLL)
        await asyncio.to_thread(self._supervisor.close)
        self.closed = True
