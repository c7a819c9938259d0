"""Chooses a reader or a writer by a file's suffix."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.tools.tables.added import Added, Column
from safeserve.tools.tables.delimited import Delimited
from safeserve.tools.tables.json_rows import JsonArray, JsonLines, holds_an_array
from safeserve.tools.tables.plain_lines import PlainLines, holds_a_table
from safeserve.tools.tables.table import Reading, Table, Wanted
from safeserve.tools.tables.text_lines import is_compressed
from safeserve.tools.tables.text_output import DelimitedOutput, JsonOutput

SUFFIXES = ".csv, .tsv, .xlsx, .jsonl, .json, .txt or .parquet"
_CSV, _TSV, _TEXT, _JSON_LINES, _JSON, _PARQUET, _WORKBOOK = "csv", "tsv", "txt", "jsonl", "json", "parquet", "xlsx"
_TEXT_FORMATS = {
    ".csv": _CSV,
    **dict.fromkeys((".tsv", ".tab"), _TSV),
    ".txt": _TEXT,
    **dict.fromkeys((".jsonl", ".ndjson"), _JSON_LINES),
    ".json": _JSON,
}
_FORMATS = _TEXT_FORMATS | dict.fromkeys((".parquet", ".pq"), _PARQUET) | {".xlsx": _WORKBOOK}


class Output(Protocol):
    def write(self, path: Path, added: Iterator[Added]) -> None: ...


def format_of(path: Path) -> str:
    found = (
        _TEXT_FORMATS.get(Path(path.stem).suffix.lower()) if is_compressed(path) else _FORMATS.get(path.suffix.lower())
    )
    if found is None:
        raise FatalError(f"{path} must end in {SUFFIXES}. A text file's name may also have .gz after that.")
    if found == _PARQUET:
        extras.require("files", f"{path} is a Parquet file", "pyarrow")
    if found == _WORKBOOK:
        extras.require("files", f"{path} is a workbook", "openpyxl")
    return found


def spreads_vectors(path: Path) -> bool:
    """Whether this file has a column for each number of a vector."""
    return format_of(path) in (_CSV, _TSV, _TEXT, _WORKBOOK)


def open_table(path: Path, reading: Reading, text: Wanted) -> Table:
    if not path.is_file():
        raise FatalError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    kind = format_of(path)
    if kind == _WORKBOOK:
        from safeserve.tools.tables.workbook import Workbook

        return Workbook(path, reading, text)
    if reading.sheet is not None:
        raise FatalError(f"--sheet is for a workbook, and {path} is none.")
    if kind == _PARQUET:
        from safeserve.tools.tables.parquet import Parquet  # pyarrow takes time and memory

        return Parquet(path)
    if kind in (_JSON, _JSON_LINES):
        return JsonArray(path, reading) if holds_an_array(path, reading) else JsonLines(path, reading)
    if kind == _TEXT and not holds_a_table(path, reading, text):
        return PlainLines(path, reading)
    return Delimited(path, reading, text, tabbed=kind != _CSV)


def output_for(path: Path, table: Table, columns: Sequence[Column]) -> Output:
    """Raises FatalError now if the rows cannot be written in this format."""
    kind = format_of(path)
    if kind in (_CSV, _TSV, _TEXT):
        semicolons = table.saved_as and table.saved_as.delimiter == ";"  # as Excel has them in much of Europe
        return DelimitedOutput(
            table, columns, "\t" if kind != _CSV else ";" if semicolons else ",", is_compressed(path)
        )
    if kind == _WORKBOOK:
        from safeserve.tools.tables.workbook import WorkbookOutput

        return WorkbookOutput(table, columns)
    [(name, count)] = Counter(table.columns).most_common(1)
    if count > 1:
        raise FatalError(
            f"{table.path} has {count} columns named {name!r}, which only CSV, TSV and a workbook can hold."
        )
    if kind == _PARQUET:
        from safeserve.tools.tables.parquet import ParquetOutput

        return ParquetOutput(table, columns)
    return JsonOutput(table, columns, as_array=kind == _JSON, compressed=is_compressed(path))
