"""Writes CSV, TSV and JSON Lines, always in UTF-8."""

import base64
import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safeserve.tables.added import Added, Column, Content
from safeserve.tables.table import Table
from safeserve.wire.render import as_spreadsheet_text


def _as_text(value: Any) -> str:
    """For what Parquet has and JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_dump = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
_LONE_SURROGATES = "backslashreplace"  # They come from JSON's escapes, and are written as those.


class DelimitedOutput:
    def __init__(self, table: Table, columns: Sequence[Column], delimiter: str) -> None:
        self._table, self._columns, self._delimiter = table, columns, delimiter

    def write(self, path: Path, added: Iterator[Added]) -> None:
        with path.open("w", encoding="utf-8", errors=_LONE_SURROGATES, newline="") as file:
            writer = csv.writer(file, delimiter=self._delimiter)
            headings = (as_spreadsheet_text(name) for column in self._columns for name in column.headings)
            writer.writerow([*self._table.columns, *headings])
            for row, ours in zip(self._table.rows(), added, strict=True):
                writer.writerow([*map(_cell, row.cells), *self._our_cells(ours)])

    def _our_cells(self, ours: Added) -> Iterator[Any]:
        for column, value in zip(self._columns, ours, strict=True):
            if column.content is Content.VECTOR:
                yield from value or [""] * column.size
            else:
                yield as_spreadsheet_text(value) if isinstance(value, str) else _cell(value)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _dump(value) if isinstance(value, int | float | list | dict) else _as_text(value)


class JsonLinesOutput:
    def __init__(self, table: Table, columns: Sequence[Column]) -> None:
        self._table, self._names = table, [column.name for column in columns]

    def write(self, path: Path, added: Iterator[Added]) -> None:
        """Ours are put inside a line as it was written, so that its numbers keep every digit."""
        with path.open("w", encoding="utf-8", errors=_LONE_SURROGATES, newline="") as file:
            for row, ours in zip(self._table.rows(), added, strict=True):
                source = row.source or _dump(dict(zip(self._table.columns, row.cells, strict=True)))
                theirs = source.removesuffix("}").rstrip()
                members = _dump(dict(zip(self._names, ours, strict=True))).removeprefix("{")
                file.write(f"{theirs}{'' if theirs == '{' else ', '}{members}\n")
