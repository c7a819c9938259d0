"""Writes CSV, TSV, JSON and JSON Lines, always in UTF-8."""

import base64
import csv
import gzip
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from safeserve.tools.tables.added import Added, Column, Content
from safeserve.tools.tables.table import NewText, Row, Table, WrittenNumber
from safeserve.wire.render import as_spreadsheet_text


def _as_text(value: Any) -> str:
    """For what Parquet has and JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_dump = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
_LONE_SURROGATES = "backslashreplace"  # They come from JSON's escapes, and are written as those.


def _open(path: Path, compressed: bool, encoding: str = "utf-8") -> IO[str]:
    if compressed:
        return gzip.open(path, "wt", encoding=encoding, errors=_LONE_SURROGATES, newline="")
    return path.open("w", encoding=encoding, errors=_LONE_SURROGATES, newline="")


class DelimitedOutput:
    def __init__(self, table: Table, columns: Sequence[Column], delimiter: str, compressed: bool) -> None:
        self._table, self._columns, self._delimiter, self._compressed = table, columns, delimiter, compressed
        self._point = "," if delimiter == ";" and table.saved_as and table.saved_as.decimal_commas else "."

    def write(self, path: Path, added: Iterator[Added]) -> None:
        with _open(path, self._compressed, "utf-8-sig" if self._table.opened_in_excel else "utf-8") as file:
            writer = csv.writer(file, delimiter=self._delimiter)
            headings = (as_spreadsheet_text(name) for column in self._columns for name in column.headings)
            writer.writerow([*map(self._their_cell, self._table.columns), *headings])
            for row, ours in zip(self._table.rows(), added, strict=True):
                writer.writerow([*map(self._their_cell, row.cells), *self._our_cells(ours)])

    def _their_cell(self, value: Any) -> str:
        """A spreadsheet's own cells come back as they were. Any other format's texts were never formulas."""
        return value if self._table.saved_as and not isinstance(value, NewText) else _cell(value)

    def _our_cells(self, ours: Added) -> Iterator[Any]:
        for column, value in zip(self._columns, ours, strict=True):
            if column.content is Content.VECTOR:
                yield from (str(each).replace(".", self._point) for each in value or [""] * column.size)
            else:
                yield _cell(value).replace(".", self._point) if column.content is Content.NUMBER else _cell(value)


def as_plain_text(value: Any) -> str:
    if isinstance(value, list | dict | WrittenNumber):
        return _as_json(value)
    return _dump(value) if isinstance(value, int | float) else _as_text(value)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return as_plain_text(value) if isinstance(value, int | float) else as_spreadsheet_text(as_plain_text(value))


def _as_json(value: Any) -> str:
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):  # In Parquet, NaN often stands for a missing value.
        return "null" if math.isnan(value) else f'"{_dump(value)}"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dump(key)}: {_as_json(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(_as_json, value))}]" if isinstance(value, list | tuple) else _dump(value)


class JsonOutput:
    """An object on each line, with or without an array around them."""

    def __init__(self, table: Table, columns: Sequence[Column], as_array: bool, compressed: bool) -> None:
        self._table, self._names = table, [column.name for column in columns]
        self._as_array, self._compressed = as_array, compressed

    def write(self, path: Path, added: Iterator[Added]) -> None:
        objects = itertools.starmap(self._object, zip(self._table.rows(), added, strict=True))
        with _open(path, self._compressed) as file:
            if self._as_array:
                file.write("[")
                file.writelines(f"{',' if place else ''}\n{each}" for place, each in enumerate(objects))
                file.write("\n]\n")
            else:
                file.writelines(f"{each}\n" for each in objects)

    def _object(self, row: Row, ours: Added) -> str:
        """Ours are put inside a line as it was written."""
        source = row.source or _as_json(dict(zip(self._table.columns, row.cells, strict=True)))
        theirs = source.removesuffix("}").rstrip()
        members = _dump(dict(zip(self._names, ours, strict=True))).removeprefix("{")
        return f"{theirs}{'' if theirs == '{' else ', '}{members}"
