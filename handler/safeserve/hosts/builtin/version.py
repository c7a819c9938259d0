"""One version of a model: a private copy of its files, its settings, its hooks and its counts."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.archives.source import open_model
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.identity import file_stamp
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.settings import Settings, gather
from safeserve.hosts.builtin.lanes import Lane
from safeserve.hosts.builtin.roles import Role, main_role
from safeserve.ipc.messages import ModelSpec
from safeserve.service import snapshot
from safeserve.service.hooks import Hooks, find_hooks
from safeserve.service.metrics import Metrics
from safeserve.supervisor.supervisor import Status
from safeserve.supervisor.workers import worker_count

Stamp = frozenset[tuple[Path, Hashable]]  # each file, with what `file_stamp` gave


@dataclass(frozen=True)
class Origin:
    """Where a model's files come from."""

    address: str  # as MODEL on the command line
    stamp: Stamp | None = None  # for one in a store
    copy: bool = True  # whether their owner may write over them
    fault: str | None = None  # why these files must not be served


def take_stamp(path: Path) -> Stamp:
    """It changes with any write to an archive or in a folder, and when a link is pointed elsewhere."""
    files = [path] if path.is_file() else []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return frozenset((each, file_stamp(each)) for each in files)


class Version:
    """It outlives its processes, so that an evicted model starts again from the very files that were proven."""

    def __init__(self, origin: Origin, flags: Mapping[str, str], defaults: Mapping[str, Any]) -> None:
        """Unpacks or copies the files, which takes a while. Raises FatalError or OSError."""
        if origin.fault:
            raise FatalError(origin.fault)
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(open_model(origin.address, flags))
            checkpoint = source.checkpoint
            self.settings = _settings(checkpoint, flags, defaults)
            root, code, hooks = checkpoint.root, checkpoint.code, find_hooks(checkpoint.code)
            if origin.copy and not source.fixed:
                root, code = snapshot.private_copy(checkpoint, stack, insist=origin.stamp is not None)
            if origin.stamp is not None and origin.stamp != take_stamp(Path(origin.address)):
                raise FatalError(f"{origin.address} changed while it was being read.")
            self.spec = ModelSpec(root.resolve(), self.settings, version=checkpoint.version)
            self.shown_folder = origin.address if Path(origin.address).is_file() else str(checkpoint.root)
            self.role = main_role(checkpoint, self.settings)
            self.weight_bytes = sum(path.stat().st_size for path in checkpoint.weights.files)
            self.hooks = Hooks(hooks and code / hooks.name, private=True)
            # Hooks are written for a worker that has one thread.
            self.hook_lane = stack.enter_context(contextlib.closing(Lane())) if self.hooks.defined else None
            self._paths = [path for path, _ in take_stamp(root) if not path.is_symlink()]
            self._files = stack.pop_all()
        self.metrics = Metrics()
        self.status: Status = {}  # the last one
        self.files_version: str | None = None  # once it has been proven
        self.memory: int | None = None  # bytes, once it has settled
        self.gpu_memory = 0  # the same, of each worker

    @property
    def has_lost_files(self) -> bool:
        """Programs that clean $TMPDIR do not ask whose files they are."""
        return not all(path.exists() for path in self._paths)

    def close(self) -> None:
        self._files.close()


async def prepare(origin: Origin, flags: Mapping[str, str], defaults: Mapping[str, Any], seconds: float) -> Version:
    """On a thread of its own, which is left behind if a download or a hook's import takes too long."""
    with contextlib.closing(Lane()) as lane:
        future = lane.submit(Version, origin, flags, defaults)
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
    except asyncio.TimeoutError:
        raise FatalError(f"Its files and hooks were not read within {seconds:g} s (start_timeout).") from None


def server_settings(flags: Mapping[str, str]) -> Settings:
    """Those of the flags and the variables, which hold before any model's own are known."""
    return Settings(**gather(Path(os.devnull), os.environ, flags))


def find_role(origin: Origin, flags: Mapping[str, str]) -> Role:
    if origin.fault:
        raise FatalError(origin.fault)
    with open_model(origin.address, flags) as source:
        return main_role(source.checkpoint, Settings(**source.checkpoint.chosen(os.environ, flags)))


def _settings(checkpoint: Checkpoint, flags: Mapping[str, str], defaults: Mapping[str, Any]) -> Settings:
    settings = checkpoint.settings_to_serve(flags, defaults)
    if settings.status_dir:
        log.warning("status_dir is not applied: the built-in server gives every model's status at /v1/models")
    return dataclasses.replace(settings, workers=worker_count(settings))
