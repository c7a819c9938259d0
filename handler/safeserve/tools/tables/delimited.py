"""CSV and TSV. The header is the row that names the column of texts, and the separator is the one that reveals it."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.tools.tables.table import CsvForm, Reading, Row, Table, Wanted, find_header, no_such_column
from safeserve.tools.tables.text_lines import LONGEST_ROW, open_text, read_lines
from safeserve.wire.formats import csv_header, quotes
from safeserve.wire.formats.csv_header import TopRow, trimmed

_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


class Delimited(Table):
    def __init__(self, path: Path, reading: Reading, text: Wanted, tabbed: bool) -> None:
        quotes.allow_cells_of(LONGEST_ROW)
        self.path, self._reading = path, reading
        header, self._spaced = self._find_header(text)
        self._header = header
        self._single = len(trimmed(header.cells)) == 1 and header.delimiter == csv_header.NO_SEPARATOR
        width, self.count, short = len(trimmed(header.cells)), 0, 0
        semicolons, decimal_commas = header.delimiter == ";", False
        tabbed = tabbed if self._single else header.delimiter == "\t"
        strays = quotes.StrayQuotes(header.delimiter, len(header.cells), tabbed, self._spaced)
        for count, (line, cells) in enumerate(self._below_header(), 1):
            strays.look_at(line, cells)
            decimal_commas = decimal_commas or (semicolons and any(map(_DECIMAL_COMMA.fullmatch, cells)))
            if (used := len(trimmed(cells))) > len(header.cells):
                raise FatalError(
                    f"Line {line:,} of {path} has {used} cells, and the header has {len(header.cells)}. "
                    "Put a text that holds the separator in double quotes."
                )
            if used:  # Spreadsheets save empty rows below a table, and empty columns beside it.
                width, self.count = max(width, used), count
            if 0 < len(cells) < len(trimmed(header.cells)) and used and not short:
                short = line
        if strays.line and not reading.sure_of_quotes:
            raise FatalError(
                f"The quote on line {strays.line:,} of {path} may open a text of several lines, or be a character that "
                "would join several rows into one. Add --quotes for the first, or --no-quotes for the second."
            )
        if short:
            log.warning("some rows of %s have fewer cells than the header; the first is on line %d", path, short)
        self.columns = header.cells[:width]
        self.saved_as = CsvForm(header.delimiter, decimal_commas)
        with open_text(path, reading.encoding) as file:
            self.opened_in_excel = semicolons or codecs.lookup(file.encoding).name != "utf-8"

    def rows(self) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells in itertools.islice(self._below_header(), self.count):
            yield Row(line, cells if len(cells) == width else (cells + [""] * width)[:width])

    def _below_header(self) -> Iterator[tuple[int, list[str]]]:
        """In a single column, a blank line is an empty cell. Among several it is no row at all."""
        header = self._header
        lines = itertools.islice(read_lines(self.path, self._reading.encoding), header.line - 1, None)
        parsed = self._parse(lines, header.delimiter, self._spaced, header.line)
        for line, cells in itertools.islice(parsed, 1, None):
            if self._single or len(cells) > 1 or trimmed(cells):
                yield line, cells

    def _parse(
        self, lines: Iterable[str], delimiter: str, spaced: bool, first: int = 1
    ) -> Iterator[tuple[int, list[str]]]:
        quote = '"' if self._reading.quotes else None
        line, room = first, LONGEST_ROW

        def bounded() -> Iterator[str]:
            """An unclosed quote would otherwise take the rest of the file into memory."""
            nonlocal room
            for text in lines:
                if (room := room - len(text)) < 0:
                    raise csv.Error("unexpected end")
                yield text

        reader = csv.reader(bounded(), delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line, room = first + reader.line_num, LONGEST_ROW
        except csv.Error as error:
            cause = "text after a closing quote" if "expected after" in str(error) else "a quote that is not closed"
            raise FatalError(
                f'Line {line:,} of {self.path} has {cause}. Quote a whole cell, and write " inside it as "". If quotes '
                "are plain characters in this file, add --no-quotes."
            ) from None

    def _find_header(self, text: Wanted) -> tuple[TopRow, bool]:
        """Also says whether a space follows each separator."""
        top = list(itertools.islice(read_lines(self.path, self._reading.encoding), csv_header.WITHIN))
        delimiters = self._reading.delimiter or csv_header.DELIMITERS
        if top and (hint := csv_header.EXCELS_HINT.match(top[0])):
            top[0], delimiters = "\n", self._reading.delimiter or hint[1]
        tops = [csv_header.top_rows(self._filled_rows(top, delimiter), delimiter) for delimiter in delimiters]
        if not (firsts := [row for rows in tops for row in rows[:1]]):
            raise FatalError(f"{self.path} has no header row." if "".join(top).strip() else f"{self.path} is empty.")
        if not (header := find_header(tops, text)):
            widest = max(firsts, key=lambda row: len(trimmed(row.cells)))
            advice = f"If line {widest.line} is a title, remove it. If it is data, put a header row above it."
            raise no_such_column(self.path, text, trimmed(widest.cells), advice)
        if header not in firsts:
            log.warning("the header of %s is on line %d, and the title above it is left out", self.path, header.line)
        if len(header.cells) == 1 and not self._reading.delimiter:  # A separator can only be part of a text.
            return header._replace(delimiter=csv_header.NO_SEPARATOR), False
        separators = top[header.line - 1].rstrip(f"{header.delimiter} \r\n").split(header.delimiter)[1:]
        return header, bool(separators) and all(each.startswith(" ") for each in separators)

    def _filled_rows(self, lines: list[str], delimiter: str) -> csv_header.Rows:
        return ((line, cells) for line, cells in self._parse(lines, delimiter, spaced=True) if trimmed(cells))
