"""Folders in $TMPDIR that do not outlive their process for long, however it ends.

The owner holds a lock on its folder, which the kernel releases when the owner dies. So a folder that can be locked is
a dead process's, even where several containers share the disk.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_locks: set[int] = set()


@contextlib.contextmanager
def scratch_folder(purpose: str, parent: str | None = None) -> Iterator[Path]:
    sweep(parent)
    folder, lock = _make_locked(purpose, parent)
    owner = os.getpid()
    _locks.add(lock)
    try:
        yield folder
    finally:
        if os.getpid() == owner:  # A forked child of the program leaves it to its parent.
            shutil.rmtree(folder, ignore_errors=True)
            _locks.remove(lock)
            os.close(lock)


@contextlib.contextmanager
def scratch_for_children() -> Iterator[None]:
    """Makes one the $TMPDIR of the programs that are started meanwhile, since a killed compiler leaves its files."""
    usual = tempfile.gettempdir()
    with scratch_folder("build") as folder:
        os.environ["TMPDIR"] = str(folder)
        try:
            yield
        finally:
            os.environ["TMPDIR"] = usual


def sweep(parent: str | None = None) -> None:
    """Removes what dead processes have left."""
    for folder in Path(parent or tempfile.gettempdir()).glob("safeserve-*.tmp"):
        with contextlib.suppress(OSError):  # It is in use, or it is someone else's.
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.getuid():
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(lock)


def _make_locked(purpose: str, parent: str | None) -> tuple[Path, int]:
    """Another process may sweep a folder away before it is locked, and then we make another."""
    while True:
        folder = Path(tempfile.mkdtemp(".tmp", f"safeserve-{purpose}-", parent))
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Where folders cannot be locked, none is ever swept.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return folder, lock
            os.close(lock)


def _let_go_in_child() -> None:
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
