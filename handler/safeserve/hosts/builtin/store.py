"""Follows a model store: a folder in which each folder or archive is a model."""

import asyncio
import math
import re
import time
from pathlib import Path

from safeserve.archives.source import ARCHIVE_SUFFIX
from safeserve.core.log import log
from safeserve.hosts.builtin.models import Models
from safeserve.hosts.builtin.overwrites import Watched
from safeserve.hosts.builtin.version import Origin, take_stamp
from safeserve.hosts.jvm.manifest import model_name

_QUIET = 1.5  # seconds without a change, after which the files are looked at
_NOT_MODELS = ("lost+found", "__MACOSX")


class Store:
    def __init__(self, folder: Path, models: Models) -> None:
        """The models that are already there have come from the command line, and keep their names."""
        self._folder, self._models = folder.absolute(), models
        self._taken = {model.name for model in models}
        self._seen: dict[str, tuple[list[Origin], float]] = {}  # by name: what has it, and since when
        self._watched: dict[str, Watched] = {}
        self._checking: asyncio.Task[object] | None = None
        self.has_been_read = False

    async def look(self) -> None:
        try:
            found = await asyncio.to_thread(self._scan)
        except OSError as error:
            self._say({f"the model store cannot be read, so its models stay as they are: {error}"})
            self.has_been_read = True
            return
        now, complaints = time.monotonic(), set()
        for name in sorted(found.keys() | self._seen.keys()):
            origins = found.get(name, [])
            if name not in self._seen or self._seen[name][0] != origins:
                self._seen[name] = (origins, now if self.has_been_read else -math.inf)
            if now - self._seen[name][1] < _QUIET:
                continue
            if not origins:
                del self._seen[name]
            if origins and name in self._taken:
                complaints.add(f"{origins[0].address} is not served, because the command line has a model of its name")
            elif len(origins) > 1:
                both = " and ".join(origin.address for origin in origins)
                fault = f"{both} have one name, so neither is taken up. Remove one of them."
                self._apply(name, Origin(both, frozenset(), fault=fault))
            elif name not in self._taken:
                self._apply(name, await self._judge(name, origins))
        self._say(complaints)
        self.has_been_read = True
        self._check_one()

    def _check_one(self) -> None:
        """A model that nobody has asked for is read once, so that files which cannot serve are reported in time."""
        if self._checking is None or self._checking.done():
            unread = next((model for model in self._models if model.is_unread), None)
            self._checking = asyncio.create_task(unread.role()) if unread else None

    async def _judge(self, name: str, origins: list[Origin]) -> Origin | None:
        if not origins:  # It stays watched, since removing a folder may be the first step of replacing it.
            return None
        [found], watched = origins, self._watched.get(name)
        if watched is None or watched.origin.address != found.address:
            watched = self._watched[name] = Watched(found.address)
        if watched.origin.stamp != found.stamp:
            await asyncio.to_thread(watched.take_up, found)
        return watched.origin

    def _apply(self, name: str, origin: Origin | None) -> None:
        model = self._models.find(name)
        if model and origin:
            model.origin = origin
            if model.outdated and (model.version or model.error):  # One that nobody has asked for waits for that.
                model.load()
        elif origin:
            self._models.add(name, origin)
        elif model:
            log.info("%s has left the store, and is no longer served", name)
            self._models.remove(name)

    def _scan(self) -> dict[str, list[Origin]]:
        found: dict[str, list[Origin]] = {}
        for path in sorted(self._folder.iterdir()):
            if path.name.startswith(".") or path.name in _NOT_MODELS:
                continue
            if path.is_dir() or ARCHIVE_SUFFIX.search(path.name):
                stem = path.name if path.is_dir() else ARCHIVE_SUFFIX.sub("", path.name)
                name = stem if re.fullmatch(r"\w[\w.-]*", stem) else model_name(stem)  # Any script's letters stay.
                found.setdefault(name, []).append(Origin(str(path), take_stamp(path)))
        return found

    def _say(self, complaints: set[str]) -> None:
        for complaint in sorted(complaints.difference(self._models.warnings)):
            log.error("%s", complaint)
        self._models.warnings = sorted(complaints)
