"""Compiled artifacts and verdicts on disk: private, checksummed, and never worth failing for.

<root>/v1/<key>/verdicts.json      the precisions and the modes that cannot work
<root>/v1/<key>/<mode>/            an artifact, valid only while its manifest.json matches its files
<root>/v1/<key>/<name>.arrays      a file of the mode native: a model's answers or weights
"""

import contextlib
import fcntl
import os
import re
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safeserve.core.files import key, read_json, write_json

FORMAT = "v1"
_KEEP_SECONDS = 30 * 86400


def chosen_root(cache_dir: str = "") -> Path:
    if cache_dir := cache_dir or os.environ.get("SAFESERVE_CACHE_DIR", ""):
        return Path(cache_dir).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "safeserve")  # noqa: PTH111


def fallback_root() -> Path:
    return Path(tempfile.gettempdir(), f"safeserve-cache-{os.getuid()}")


def usable_roots(root: Path) -> Iterator[Path]:
    """Each is the fallback for the one before, and is made only once it is asked for."""
    return (each for each in (root, fallback_root()) if not problem_with(each))


def problem_with(root: Path) -> str | None:
    """Creates the folder if need be. Libraries are loaded from it, so nobody else may be able to write there."""
    folder = root / FORMAT
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if root.is_symlink() or folder.is_symlink():
            return "it is a link, which may come to point elsewhere"
        # In a folder with the sticky bit, such as /tmp, others cannot replace what is ours.
        if root.stat().st_mode & 0o022 and not root.stat().st_mode & stat.S_ISVTX:
            return "other users can write to it"
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid() or root.stat().st_uid not in (0, os.getuid()):
            return "it belongs to another user"
        if folder.stat().st_mode & 0o022:
            return "other users can write to it"
        if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
            return "it is mounted noexec"
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(65536))
    except OSError as error:
        return (error.strerror or str(error)).lower()
    return None


class VerdictStore:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "verdicts.json"

    def read(self) -> dict[str, Any]:
        stored = read_json(self._path)
        return stored["verdicts"] if "verdicts" in stored and stored.get("sum") == self._sum(stored["verdicts"]) else {}

    def write(self, name: str, verdict: Any) -> None:
        """A verdict of None forgets the name."""
        verdicts = {name: value for name, value in (self.read() | {name: verdict}).items() if value is not None}
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._path, {"verdicts": verdicts, "sum": self._sum(verdicts)})

    def _sum(self, verdicts: dict[str, Any]) -> str:
        """It also covers the folder's name, so that another model's file does not pass."""
        return key(self._path.parent.name, verdicts)


class Artifact:
    """Built in place, because compilers record absolute paths. Writing the manifest is what commits it."""

    def __init__(self, folder: Path, mode: str, precision: str) -> None:
        self.path = folder / re.sub(r"[^\w.-]", "_", f"{mode}-{precision}")
        self.manifest = self.path / "manifest.json"

    def intact(self) -> bool:
        stored = read_json(self.manifest)
        sums = stored.get("files")
        if not isinstance(sums, dict) or stored.get("sum") != key(sums):
            return False
        try:
            if any(_checksum(self.path / name) != value for name, value in sums.items()):
                return False
        except OSError:
            return False
        with contextlib.suppress(OSError):  # An archive's may be read-only.
            os.utime(self.path.parent)
        return True

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.manifest.unlink()

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], None]) -> Iterator[None]:
        """One build at a time, across every process that shares this cache."""
        self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.path.parent.parent / "build.lock").open("w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    while_waiting()
                    time.sleep(0.5)
            yield

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            yield
            files = (path for path in self.path.rglob("*") if path.is_file() and path.suffix not in (".lock", ".pyc"))
            sums = {str(path.relative_to(self.path)): _checksum(path) for path in files if path != self.manifest}
            write_json(self.manifest, {"files": sums, "sum": key(sums)})
        except BaseException:
            shutil.rmtree(self.path, ignore_errors=True)
            raise


def trim(newest: Path, cache_size: int) -> None:
    """Removes entries beside the one that was just written, the least recently used first, until the rest fit.

    An engine that runs is not harmed, since it has read or mapped its files, and the next one makes them again.
    """
    entries = []
    for folder in newest.parent.iterdir():
        if re.fullmatch("[0-9a-f]{24}", folder.name):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
                entries.append((folder.stat().st_mtime, size, folder))
    total = sum(size for _, size, _ in entries)
    for used_at, size, folder in sorted(entries):
        if folder != newest and (total > cache_size or time.time() - used_at > _KEEP_SECONDS):
            shutil.rmtree(folder, ignore_errors=True)
            total -= size


def _checksum(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]
