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
from safeserve.tools.predict.columns import Labelled

VERSION, VERSION_FOR_PIECES = 1, 2  # In the second, each row is a list of its pieces' cells.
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
        self.chunks = self.rows = self.failed = self.truncated = 0
        self._by_piece = False

    def resume(self, key: str, by_piece: bool = False) -> None:
        """Drops a last line that was cut short."""
        self._by_piece = by_piece
        header = json.dumps({"version": VERSION_FOR_PIECES if by_piece else VERSION, "key": key}).encode() + b"\n"
        self._file.seek(0)
        first = self._file.readline(1000)
        if not header.startswith(first):
            raise FatalError(
                f"{self.path} is from a run with another file, model or options. To finish that run, repeat its "
                "command. To start again, remove it."
            )
        end = len(first) if first == header else 0
        for line in self._file:
            if (chunk := self._parsed(line)) is None:
                break
            self._count(chunk)
            end += len(line)
        self._file.truncate(end)
        if not end:
            self._append(header)

    def add(self, chunk: list[Labelled]) -> None:
        stored = chunk if self._by_piece else [cells for [cells] in chunk]
        self._append(json.dumps(stored, separators=(",", ":")).encode() + b"\n")
        self._count(chunk)

    def _append(self, line: bytes) -> None:
        """Past the buffer, where a line that did not fit on the disk would fail again at every later call."""
        with writing(self.path, AGAIN):
            while line:
                line = line[os.write(self._file.fileno(), line) :]

    def read(self) -> Iterator[Labelled]:
        with self.path.open("rb") as file:
            file.readline()
            yield from (row for line in file for row in self._parsed(line) or ())

    def close(self) -> None:
        """A journal without any work in it is of no use."""
        if self.path.exists() and not self.chunks and self._is_empty():
            self.path.unlink()
        self._file.close()

    def _is_empty(self) -> bool:
        with self.path.open("rb") as file:
            first = file.readline(1000)
            return (not first or first.startswith(b'{"version"')) and not file.read(1)

    def _count(self, chunk: list[Labelled]) -> None:
        self.chunks += 1
        self.rows += len(chunk)
        for [*_, truncated, error], *_ in chunk:
            self.failed += error is not None
            self.truncated += bool(truncated)

    def _parsed(self, line: bytes) -> list[Labelled] | None:
        if not line.endswith(b"\n"):
            return None
        try:
            return [row if self._by_piece else [row] for row in json.loads(line)]
        except ValueError:
            return None
