"""A file's texts, in chunks that do not depend on timing, so that a resumed run sends the same requests."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.core import task_names
from safeserve.tools.tables.formats import open_table
from safeserve.tools.tables.table import Reading, Row, Wanted

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 50_000
_PAIR = Wanted("--pair-column", ("text_pair",))


class Unusable(NamedTuple):
    """In place of a row's text or its answer."""

    reason: str


Input = str | dict[str, str]
Chunk = list[Input | Unusable]


@dataclass(frozen=True)
class FileOptions:
    path: Path
    reading: Reading
    text_column: str | None
    pair_column: str | None


class TextColumns:
    def __init__(self, options: FileOptions, task: str) -> None:
        asks = task == task_names.QUESTION_ANSWERING
        usual = ("question",) if asks else ("text", "inputs")
        text = Wanted("--text-column", (options.text_column,) if options.text_column else usual)
        self.table = table = open_table(options.path, options.reading, text)
        self.places = [table.find(text)]
        self._keys = ("question", "context") if asks else ("text", "text_pair")
        classifies = task == task_names.CLASSIFICATION
        if asks or options.pair_column or (classifies and _PAIR.matches(table.columns)):
            self.places.append(table.find(_PAIR._replace(names=(options.pair_column or self._keys[1],))))

    def input_of(self, row: Row) -> Input | Unusable:
        cells = [row.cells[place] for place in self.places]
        for place, cell in zip(self.places, cells, strict=True):
            name = self.table.columns[place].strip()
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                return Unusable(f"{name} is empty")
            if not isinstance(cell, str):
                return Unusable(f"{name} is not a string")
            if cell == self.table.columns[place] and list(row.cells) == self.table.columns and len(row.cells) > 1:
                return Unusable("the row repeats the header")
        return cells[0] if len(cells) == 1 else dict(zip(self._keys, cells, strict=True))

    def chunks(self) -> Iterator[Chunk]:
        return in_chunks(map(self.input_of, self.table.rows()))


def in_chunks(inputs: Iterator[Any]) -> Iterator[Chunk]:
    chunk: Chunk = []
    characters = 0
    for each in inputs:
        chunk.append(each)
        characters += sum(map(len, each.values())) if isinstance(each, dict) else len(each)
        if len(chunk) == _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
