"""Each worker's status as PID.json in status_dir, which is how the launcher knows of them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from safeserve.core.files import read_json, write_json
from safeserve.supervisor.supervisor import Status


class StatusFile(NamedTuple):
    pid: int
    status: Status
    written: float


class Losses(NamedTuple):
    workers: int = 0
    engines: int = 0


def write(folder: Path, status: Status) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / f"{os.getpid()}.json", status)


def read(folder: Path, since: float) -> list[StatusFile]:
    entries = []
    for path in folder.glob("[0-9]*.json"):
        with contextlib.suppress(OSError, ValueError):
            if (written := path.stat().st_mtime) >= since and (status := read_json(path)):
                entries.append(StatusFile(int(path.stem), status, written))
    return entries


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def take_over(folder: Path, since: float) -> Losses:
    """For a new worker: the counts of a dead one that it replaces, with that death and the death of its engine."""
    for pid, status, _ in read(folder, since):
        if not is_alive(pid) and not status["error"]:
            with contextlib.suppress(OSError):  # Another new worker was quicker.
                (folder / f"{pid}.json").unlink()
                return Losses(status["worker_restarts"] + 1, status["restarts"] + 1)
    return Losses()
