"""OUT.partial: the cells that have been computed so far, so that a run which was killed can go on.

Its first line has the format's version, and a key for everything that the cells depend on. Each later line is a chunk.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from safeserve.core.errors import FatalError
from safeserve.core.files import writing
from safeserve.tools.tables.added import Added

VERSION = 1
AGAIN = ", and repeat the command to go on where it stopped"


class Journal:
    def __init__(self, path: Path) -> None:
        with writing(path):
            self.path, self._file = path, path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise FatalError(f"Another `safeserve predict` is writing {path}.") from None
        self.chunks = self.rows = self.failed = 0

    def resume(self, key: str) -> None:
        """Drops a last line that was cut short."""
        header = json.dumps({"version": VERSION, "key": key}).encode() + b"\n"
        self._file.seek(0)
        first = self._file.readline(1000)
        if not header.startswith(first):
            raise FatalError(
                f"{self.path} is from a run with another file, model or options. To finish that run, repeat its "
                "command. To start again, remove it."
            )
        end = len(first) if first == header else 0
        for line in self._file:
            if (chunk := _parsed(line)) is None:
                break
            self._count(chunk)
            end += len(line)
        self._file.truncate(end)
        if not end:
            self._append(header)

    def add(self, chunk: list[Added]) -> None:
        self._append(json.dumps(chunk, separators=(",", ":")).encode() + b"\n")
        self._count(chunk)

    def _append(self, line: bytes) -> None:
        """Past the buffer, where a line that did not fit on the disk would fail again at every later call."""
        with writing(self.path, AGAIN):
            while line:
                line = line[os.write(self._file.fileno(), line) :]

    def read(self) -> Iterator[Added]:
        with self.path.open("rb") as file:
            file.readline()
            yield from (row for line in file for row in json.loads(line))

    def close(self) -> None:
        """A journal without any work in it is of no use."""
        if self.path.exists() and not self.chunks and self._is_empty():
            self.path.unlink()
        self._file.close()

    def _is_empty(self) -> bool:
        with self.path.open("rb") as file:
            first = file.readline(1000)
            return (not first or first.startswith(b'{"version"')) and not file.read(1)

    def _count(self, chunk: list[Added]) -> None:
        self.chunks += 1
        self.rows += len(chunk)
        self.failed += sum(row[-1] is not None for row in chunk)


def _parsed(line: bytes) -> list[Added] | None:
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
