"""Labels chunks on a Ray cluster, with an actor for each copy of the model. The file and the journal stay here."""

import contextlib
import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from safeserve.archives.source import open_model
from safeserve.core.errors import FatalError
from safeserve.hosts.local.session import Session
from safeserve.tools.predict.answers import answer, settings_for
from safeserve.tools.predict.columns import Columns, Labelled
from safeserve.tools.predict.texts import Chunk

_AHEAD = 512  # chunks that are read and not yet written, which bounds this machine's memory
_MOST_DEATHS = 4  # of the workers that held one chunk, or of each one that is starting while none answers
_PATIENCE = 10  # seconds for a worker to show that it is alive, or to close


@dataclass(frozen=True)
class Assignment:
    model: str
    flags: Mapping[str, Any]
    digest: str  # of the model's files on this machine
    rows: int
    memory: int  # bytes that a worker is expected to take


class _Worker:
    """Its errors travel as results, since Ray would bury the message in a traceback."""

    def start(self, work: Assignment) -> FatalError | None:
        self._resources = contextlib.ExitStack()
        try:
            source = self._resources.enter_context(open_model(work.model, work.flags))
            session = Session(source, work.flags, settings_for(work.rows) | {"threads": 1})
            self._session = self._resources.enter_context(contextlib.closing(session))
            if session.identity.digest != work.digest:
                raise FatalError(f"{work.model} has other files there than on this machine.")
            self._columns = Columns(session.info, session.settings)
        except FatalError as error:
            self.close()
            return FatalError(f"A Ray worker cannot load the model: {error}")
        return None

    def label(self, chunk: Chunk) -> list[Labelled] | FatalError:
        try:
            return list(map(self._columns.cells, answer(self._session, chunk, self._columns.parameters)))
        except FatalError as error:
            return error

    def ping(self) -> None:
        pass

    def close(self) -> None:
        self._resources.close()


def _is_alive(worker: Any) -> bool:
    try:
        ray.get(worker.ping.remote(), timeout=_PATIENCE)
    except ray.exceptions.RayError:
        ray.kill(worker)
        return False
    return True


class _Task(NamedTuple):
    number: int
    chunk: Chunk
    deaths: int = 0


class _Pool:
    def __init__(self, work: Assignment) -> None:
        device = work.flags["device"]
        on_gpus = device == "cuda" or (device == "auto" and ray.cluster_resources().get("GPU"))
        self._unit = "GPU" if on_gpus else "CPU"
        self._actor = ray.remote(num_cpus=1, num_gpus=1 if on_gpus else 0, memory=work.memory)(_Worker)
        # Ray does not hide a node's GPUs from a worker that has reserved none.
        self._work = dataclasses.replace(work, flags={**work.flags, "device": device if on_gpus else "cpu"})
        self._idle: list[Any] = []
        # By Ray's reference. A worker without a task is starting.
        self._calls: dict[Any, tuple[Any, _Task | None]] = {}
        self._failed_starts = 0
        self.waiting: deque[_Task] = deque()
        self.done: dict[int, list[Labelled]] = {}

    def step(self) -> None:
        """Hands out what it can, and waits for one call to end."""
        while self._idle and self.waiting:
            worker, task = self._idle.pop(), self.waiting.popleft()
            self._calls[worker.label.remote(task.chunk)] = worker, task
        self._grow()
        for call in ray.wait(list(self._calls), timeout=1)[0]:
            self._finish(call, *self._calls.pop(call))

    def close(self) -> None:
        """So that the workers remove their copies of the model."""
        workers = [*self._idle, *(worker for worker, task in self._calls.values() if task)]
        ray.wait([each.close.remote() for each in workers], num_returns=len(workers), timeout=_PATIENCE)

    def _grow(self) -> None:
        """A few more than have a place now, since an autoscaler adds nodes only for workers that wait for one."""
        starting = sum(task is None for _, task in self._calls.values())
        working, places = len(self._calls) - starting, int(ray.cluster_resources().get(self._unit, 0))
        wanted = min(len(self.waiting), max(places - working, 0) + 1 + working // 4)
        for _ in range(wanted - starting):
            worker = self._actor.remote()
            self._calls[worker.start.remote(self._work)] = worker, None

    def _finish(self, call: Any, worker: Any, task: _Task | None) -> None:
        try:
            result = ray.get(call)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as death:
            ray.kill(worker)
            self._count_death(task, death)
            # A lost node takes its idle workers along, and those must not count against the chunk too.
            self._idle = list(filter(_is_alive, self._idle))
            return
        if isinstance(result, FatalError):
            raise result
        self._idle.append(worker)
        if task:
            self.done[task.number], self._failed_starts = result, 0

    def _count_death(self, task: _Task | None, death: Exception) -> None:
        if task:
            self.waiting.appendleft(task._replace(deaths=task.deaths + 1))
        else:
            self._failed_starts += 1
        if (task and task.deaths + 1 >= _MOST_DEATHS) or self._failed_starts >= _MOST_DEATHS * (len(self._calls) + 1):
            raise FatalError(
                f"Ray's workers keep dying, often for lack of memory: {str(death).strip().splitlines()[0]} Mend that, "
                "and repeat the command to go on where it stopped."
            )


def label(address: str, work: Assignment, chunks: Iterator[Chunk]) -> Generator[list[Labelled], None, None]:
    """A worker takes one GPU where the cluster has any or `device` asks for one, and otherwise one core."""
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise FatalError(f"Ray cannot be reached at {address}: {error}") from None
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        pool, read, written = stack.enter_context(contextlib.closing(_Pool(work))), 0, 0
        while True:
            for chunk in itertools.islice(chunks, _AHEAD - (read - written)):
                pool.waiting.append(_Task(read, chunk))
                read += 1
            if written == read:
                return
            pool.step()
            while written in pool.done:
                yield pool.done.pop(written)
                written += 1
