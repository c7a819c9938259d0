"""Chooses a reader or a writer by a file's suffix."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.tools.tables.added import Added, Column
from safeserve.tools.tables.delimited import Delimited
from safeserve.tools.tables.json_lines import JsonLines
from safeserve.tools.tables.table import CsvForm, Reading, Table, Wanted
from safeserve.tools.tables.text_output import DelimitedOutput, JsonLinesOutput

_CSV, _TSV, _JSON_LINES, _PARQUET = "csv", "tsv", "jsonl", "parquet"
_FORMATS = {
    ".csv": _CSV,
    **dict.fromkeys((".tsv", ".tab", ".txt"), _TSV),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _JSON_LINES),
    **dict.fromkeys((".parquet", ".pq"), _PARQUET),
}


class Output(Protocol):
    def write(self, path: Path, added: Iterator[Added]) -> None: ...


def format_of(path: Path) -> str:
    if (found := _FORMATS.get(path.suffix.lower())) is None:
        raise FatalError(f"{path} must end in .csv, .tsv, .jsonl or .parquet. A spreadsheet can save CSV.")
    if found == _PARQUET:
        extras.require("files", f"{path} is a Parquet file", "pyarrow")
    return found


def open_table(path: Path, reading: Reading, text: Wanted) -> Table:
    if not path.is_file():
        raise FatalError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    if (kind := format_of(path)) == _PARQUET:
        from safeserve.tools.tables.parquet import Parquet  # pyarrow takes time and memory

        return Parquet(path)
    return JsonLines(path, reading) if kind == _JSON_LINES else Delimited(path, reading, text, kind == _TSV)


def output_for(path: Path, table: Table, columns: Sequence[Column]) -> Output:
    """Raises FatalError now if the rows cannot be written in this format."""
    if (kind := format_of(path)) in (_CSV, _TSV):
        semicolons = table.saved_as == CsvForm(";", marked=True)  # as Excel has them in much of Europe
        return DelimitedOutput(table, columns, "\t" if kind == _TSV else ";" if semicolons else ",")
    [(name, count)] = Counter(table.columns).most_common(1)
    if count > 1:
        raise FatalError(f"{table.path} has {count} columns named {name!r}, which only CSV and TSV can hold.")
    if kind == _PARQUET:
        from safeserve.tools.tables.parquet import ParquetOutput

        return ParquetOutput(table, columns)
    return JsonLinesOutput(table, columns)
