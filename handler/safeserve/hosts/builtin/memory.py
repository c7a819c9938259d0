"""Keeps the loaded models within a limit and within each GPU's memory, by evicting the least recently used."""

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import Callable

from safeserve.core import machine
from safeserve.core.errors import Kind, Refusal, RequestError
from safeserve.core.log import about_model, log
from safeserve.diagnostics import driver
from safeserve.hosts.builtin.instance import POLL, Instance
from safeserve.hosts.builtin.version import Version
from safeserve.supervisor.processes import shared_out_memory

_LONGEST_WAIT = 30.0  # for a model that is in use to become idle
_GPU_OVERHEAD = 2**30  # bytes beside a worker's weights, until it has reported: its context, graphs and activations


class Memory:
    def __init__(self, limit: int, evicts: bool) -> None:
        self.limit = limit
        self._evicts = evicts
        self._names: dict[Instance, str] = {}
        self._own = 0  # this process's
        self._deciding = asyncio.Lock()
        self._most_first_starts = max(2, machine.cpu_limit() // 2)

    @property
    def instances(self) -> list[Instance]:
        self._names = {each: name for each, name in self._names.items() if not each.closed}
        return list(self._names)

    @property
    def used(self) -> int:
        return self._own + sum(each.memory for each in self.instances)

    async def admit(self, name: str, version: Version, is_wanted: Callable[[], bool]) -> Instance:
        """Makes room, and begins the start. Raises RequestError if there is none."""
        if version.weight_bytes > self.limit:
            sizes = f"{version.weight_bytes / 2**20:,.0f} MiB, and the memory limit is {self.limit / 2**20:,.0f} MiB"
            raise RequestError(Kind.NO_MEMORY, f"The weights of {name} take {sizes}. Raise --memory-limit.")
        needed = version.memory or version.settings.workers * machine.expected_memory(version.weight_bytes)
        deadline = math.inf
        while True:
            async with self._deciding:
                # Many first starts would only slow each other down, and take the cores from the models that serve.
                if version.memory or self._first_starts() < self._most_first_starts:
                    if await self._make_room(name, needed):
                        instance = Instance(version, needed, await self._choose_gpus(name, version), is_wanted)
                        self._names[instance] = name
                        return instance
                    if not self._evicts and not any(each.warming_up for each in self.instances):
                        raise RequestError(Kind.NO_MEMORY, f"There is no memory for {name} beside the loaded models.")
                    deadline = min(deadline, time.monotonic() + _LONGEST_WAIT)
            if time.monotonic() > deadline:
                raise Refusal(f"There is no memory for {name}, and all the loaded models are in use.", 5)
            await asyncio.sleep(5 * POLL)

    async def after_full_gpu(self, name: str, gpus: list[int], cause: str) -> None:
        """For a start that ran out of memory on those. Returns once there is more room, or raises RequestError."""
        async with self._deciding:
            if self._evicts and any([await self._evict_one(spared=name, gpu=gpu) for gpu in gpus]):
                return
        full = f"GPU {' or '.join(map(str, gpus))} has no memory for {name}"
        if self._evicts and any(set(gpus) & set(each.gpus) and self._names[each] != name for each in self.instances):
            raise Refusal(f"{full}, and all of its models are in use.", 5)
        raise RequestError(Kind.NO_MEMORY, f"{full}: {cause}")

    async def _choose_gpus(self, name: str, version: Version) -> list[list[int]]:
        """Those of each worker, with room made on them. The need may be a guess, so the start is tried in any case."""
        settings = version.settings
        if settings.device == "cpu" or not (free := await self._free_on_gpus()):
            return []
        size = len(free) if settings.model_parallel else min(settings.num_shard, len(free))
        groups = [list(range(first, first + size)) for first in range(0, len(free) - size + 1, size)]
        emptiest = groups.index(max(groups, key=lambda group: min(free[gpu] for gpu in group)))
        chosen = [groups[(emptiest + worker) % len(groups)] for worker in range(settings.workers)]
        needed = max(version.gpu_memory, version.weight_bytes // size + _GPU_OVERHEAD)
        for gpu, workers in Counter(gpu for group in chosen for gpu in group).items():
            while self._evicts and free[gpu] < workers * needed and await self._evict_one(spared=name, gpu=gpu):
                free = await self._free_on_gpus()
        return chosen

    async def _free_on_gpus(self) -> list[float]:
        """The driver counts other programs too. It cannot know of a model that has only begun to start."""
        free = [gpu.free for gpu in await asyncio.to_thread(driver.gpus)]
        for instance in self.instances:
            for gpu in instance.gpus if instance.warming_up and not instance.status.get("mode") else ():
                free[gpu] -= instance.version.weight_bytes // len(instance.groups[0]) + _GPU_OVERHEAD
        return free

    async def measure(self) -> None:
        """A model grows with its KV cache and its requests, so the limit is enforced between starts too."""
        self._own = await asyncio.to_thread(shared_out_memory, [os.getpid()])
        await self._measure_instances()
        while self._evicts and self.used > self.limit and len(self.instances) > 1 and await self._evict_one():
            pass

    async def _measure_instances(self, only_guessed: bool = False) -> None:
        for instance in self.instances:
            if instance.is_guessed if only_guessed else instance.needs_measuring:
                await asyncio.to_thread(instance.measure)

    def _first_starts(self) -> int:
        return sum(each.warming_up and not each.version.memory for each in self.instances)

    async def _make_room(self, name: str, needed: int) -> bool:
        """`needed` may be a guess. So a model is never refused for the sake of nothing but its own other version."""
        if self.used + needed > self.limit:  # One that has only just settled still counts as its guess.
            await self._measure_instances(only_guessed=True)
        while self.used + needed > self.limit and any(self._names[each] != name for each in self.instances):
            if not self._evicts or not await self._evict_one(spared=name):
                return False
        return True

    async def _evict_one(self, spared: str | None = None, gpu: int | None = None) -> bool:
        idle = [each for each in self.instances if each.idle and self._names[each] != spared]
        if not (idle := [each for each in idle if gpu is None or gpu in each.gpus]):
            return False
        oldest = min(idle, key=lambda each: each.used_at)
        before = about_model.set(self._names[oldest])
        why = "to stay within the memory limit" if gpu is None else f"to make room on GPU {gpu}"
        log.info("evicted %s, %.0f s after its last use", why, time.monotonic() - oldest.used_at)
        about_model.reset(before)
        await oldest.retire()
        return True
