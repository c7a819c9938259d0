"""Writes CSV, TSV and JSON Lines, always in UTF-8."""

import base64
import csv
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safeserve.tools.tables.added import Added, Column, Content
from safeserve.tools.tables.table import Table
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
        saved_as = self._table.saved_as
        encoding = "utf-8-sig" if saved_as and saved_as.marked else "utf-8"
        # A spreadsheet's own cells come back as they were. Any other format's texts were never formulas.
        theirs: Callable[[Any], str] = str if saved_as else _cell
        with path.open("w", encoding=encoding, errors=_LONE_SURROGATES, newline="") as file:
            writer = csv.writer(file, delimiter=self._delimiter)
            headings = (as_spreadsheet_text(name) for column in self._columns for name in column.headings)
            writer.writerow([*map(theirs, self._table.columns), *headings])
            for row, ours in zip(self._table.rows(), added, strict=True):
                writer.writerow([*map(theirs, row.cells), *self._our_cells(ours)])

    def _our_cells(self, ours: Added) -> Iterator[Any]:
        for column, value in zip(self._columns, ours, strict=True):
            if column.content is Content.VECTOR:
                yield from value or [""] * column.size
            else:
                yield _cell(value)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float | list | dict):
        return _dump(value)
    return as_spreadsheet_text(value if isinstance(value, str) else _as_text(value))


def _finite(value: Any) -> Any:
    """JSON has no such numbers. NaN is how Parquet's writers say that a value is missing."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else _dump(value)
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return list(map(_finite, value)) if isinstance(value, list | tuple) else value


class JsonLinesOutput:
    def __init__(self, table: Table, columns: Sequence[Column]) -> None:
        self._table, self._names = table, [column.name for column in columns]

    def write(self, path: Path, added: Iterator[Added]) -> None:
        """Ours are put inside a line as it was written, so that its numbers keep every digit."""
        with path.open("w", encoding="utf-8", errors=_LONE_SURROGATES, newline="") as file:
            for row, ours in zip(self._table.rows(), added, strict=True):
                source = row.source or _dump(dict(zip(self._table.columns, map(_finite, row.cells), strict=True)))
                theirs = source.removesuffix("}").rstrip()
                members = _dump(dict(zip(self._names, ours, strict=True))).removeprefix("{")
                file.write(f"{theirs}{'' if theirs == '{' else ', '}{members}\n")
