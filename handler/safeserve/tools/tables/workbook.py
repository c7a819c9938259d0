"""Excel's workbooks, read and written a row at a time with openpyxl."""

import contextlib
import datetime
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.tools.tables.added import Added, Column, Content
from safeserve.tools.tables.table import Reading, Row, Table, Wanted, find_header, listed, no_such_column
from safeserve.tools.tables.text_output import as_plain_text
from safeserve.wire.formats import csv_header
from safeserve.wire.formats.csv_header import TopRow, trimmed
from safeserve.wire.render import as_spreadsheet_text

_MOST_ROWS, _MOST_COLUMNS, _LONGEST_CELL = 1_048_576, 16_384, 32_767  # Excel's limits
_LARGEST_EXACT = 10**15  # Excel keeps 15 digits of a number.
_DIGITS_ONLY = re.compile(r"0[0 -]*0")  # a format for ids and postcodes, like 00000 or 000-00-0000
# What XML cannot hold, and an underscore that would be read as the start of such an escape.
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# Only those. Any other was typed that way: openpyxl has already taken the escape off a shared string's underscore.
_ESCAPE = re.compile("_x((?i:00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF]))_")


class Workbook(Table):
    """One sheet. Its cells are the texts that a CSV of it would have."""

    unit = "row"
    opened_in_excel = True

    def __init__(self, path: Path, reading: Reading, text: Wanted) -> None:
        self.path = path
        self._sheet, header = self._find_sheet(reading.sheet, text)
        self._first, self.count, width = header.line + 1, 0, len(trimmed(header.cells))
        for count, row in enumerate(itertools.islice(self._rows(self._sheet), header.line, None), 1):
            if used := len(trimmed(list(row.cells))):  # Rows and columns that were only formatted do not count.
                width, self.count = max(width, used), count
        self.columns = (header.cells + [""] * width)[:width]

    def rows(self) -> Iterator[Row]:
        width = len(self.columns)
        for row in itertools.islice(self._rows(self._sheet), self._first - 1, self._first - 1 + self.count):
            yield row._replace(cells=[*row.cells, *[""] * width][:width])

    def _find_sheet(self, wanted: str | None, text: Wanted) -> tuple[str, TopRow]:
        with self._opened() as book:
            names = [sheet.title for sheet in book.worksheets if wanted or sheet.sheet_state == "visible"]
        chosen = [name for name in names if wanted is None or name.casefold() == wanted.casefold()]
        if not chosen:
            raise FatalError(f"{self.path} has no sheet named {wanted!r}. Its sheets are {listed(names)}.")
        tops = {name: self._top_rows(name) for name in chosen}
        headers = {name: header for name, top in tops.items() if (header := find_header([top], text))}
        if len(headers) > 1:
            raise FatalError(f"{self.path} has texts on the sheets {listed(list(headers))}. Choose one with --sheet.")
        if not headers:
            if not (filled := next(filter(None, tops.values()), None)):
                raise FatalError(f"{self.path} is empty.")
            raise no_such_column(self.path, text, max((trimmed(row.cells) for row in filled), key=len))
        [(name, header)] = headers.items()
        if header != tops[name][0]:
            log.warning("the header of %s is in row %d, and the title above it is left out", self.path, header.line)
        return name, header

    def _top_rows(self, sheet: str) -> list[TopRow]:
        rows = (TopRow("", row.line, list(row.cells)) for row in self._rows(sheet))
        return list(itertools.islice((row for row in rows if trimmed(row.cells)), csv_header.WITHIN))

    def _rows(self, name: str) -> Iterator[Row]:
        """A formula gives the value that Excel saved with it. One that was never calculated is read as a text."""
        with self._opened() as values, self._opened(data_only=False) as formulas:
            for sheet in (values[name], formulas[name]):
                sheet.reset_dimensions()  # Some programs save a size that leaves rows out.
            for number, (saved, written) in enumerate(zip(values[name].rows, formulas[name].rows, strict=True), 1):
                cells = [
                    formula if cell.value is None and cell.data_type == "n" else cell
                    for cell, formula in zip(saved, written, strict=True)
                ]
                typed = {
                    place: (cell.value, cell.number_format)
                    for place, cell in enumerate(cells)
                    if cell.value is not None and cell.data_type in ("n", "d", "b")
                }
                yield Row(number, list(map(_as_text, cells)), typed=typed)

    @contextlib.contextmanager
    def _opened(self, data_only: bool = True) -> Iterator[Any]:
        try:
            with warnings.catch_warnings():  # They are about styles and extensions, which hold no cell.
                warnings.simplefilter("ignore")
                book = openpyxl.load_workbook(self.path, read_only=True, data_only=data_only, keep_links=False)
            with contextlib.closing(book):
                yield book
        except FatalError:
            raise
        except Exception as error:  # A broken file raises what its zip or its XML happens to cause.
            raise FatalError(
                f"{self.path} cannot be read as a workbook ({type(error).__name__}). If it has a password or is in "
                "another format, save it again as a plain .xlsx."
            ) from None


def _as_text(cell: Any) -> str:
    value = getattr(cell.value, "text", cell.value)  # An array formula is an object.
    if value is None or isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) not in (int, float) or not float(value).is_integer() or abs(value) >= _LARGEST_EXACT:
        return str(value).upper() if isinstance(value, bool) else str(value)
    mask = re.sub(r'[\\"]', "", cell.number_format)
    if value < 0 or not _DIGITS_ONLY.fullmatch(mask) or value >= 10 ** mask.count("0"):
        return str(int(value))
    return mask.replace("0", "{}").format(*str(int(value)).zfill(mask.count("0")))


class WorkbookOutput:
    def __init__(self, table: Table, columns: Sequence[Column]) -> None:
        self._table, self._columns = table, columns
        self._headings = [*table.columns, *(name for column in columns for name in column.headings)]
        if table.count >= _MOST_ROWS or len(self._headings) > _MOST_COLUMNS:
            raise _does_not_fit(f"A sheet holds {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} columns, and this has more")
        for row in table.rows():
            for value in row.cells:
                self._for_excel(value, row)

    def write(self, path: Path, added: Iterator[Added]) -> None:
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("Answers")
        sheet.freeze_panes = "A2"
        sheet.append([_cell(sheet, _escaped(name)) for name in self._headings])
        for row, ours in zip(self._table.rows(), added, strict=True):
            values = [*row.cells, *self._our_values(ours)]
            typed = (row.typed.get(place) or (self._for_excel(value, row), None) for place, value in enumerate(values))
            sheet.append([_cell(sheet, value, number_format) for value, number_format in typed])
        book.save(path)

    def _our_values(self, ours: Added) -> Iterator[Any]:
        for column, value in zip(self._columns, ours, strict=True):
            yield from (value or [None] * column.size) if column.content is Content.VECTOR else [value]

    def _for_excel(self, value: Any, row: Row) -> Any:
        if value is None or (isinstance(value, int) and abs(value) < _LARGEST_EXACT):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if len(text := _escaped(as_plain_text(value))) > _LONGEST_CELL:  # openpyxl would cut it without a word.
            where = f"{self._table.unit} {row.line:,} of {self._table.path}"
            raise _does_not_fit(f"A cell holds {_LONGEST_CELL:,} characters, and {where} needs {len(text):,}")
        return text


def _escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _cell(sheet: Any, value: Any, number_format: str | None = None) -> Any:
    cell = WriteOnlyCell(sheet, value)
    if number_format:
        cell.number_format = number_format
    if isinstance(value, str):
        cell.data_type = "s"  # openpyxl would take =1+1 for a formula, and #N/A for an error.
        if as_spreadsheet_text(value) != value:
            cell.quotePrefix = True  # So it stays a text when someone edits it.
    return cell


def _does_not_fit(cause: str) -> FatalError:
    return FatalError(f"{cause}. Write Parquet or JSON Lines instead of a workbook.")
