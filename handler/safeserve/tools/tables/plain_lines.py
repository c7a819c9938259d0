"""A text file with one text on each line, and no header."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from safeserve.core.errors import FatalError
from safeserve.tools.tables.table import Reading, Row, Table, Wanted
from safeserve.tools.tables.text_lines import read_lines
from safeserve.wire.formats import csv_header

_PROSE = re.compile(r"\w \w.*[,;] |[,;] .*\w \w")  # as in "Reach me by phone, text, or mail"


def holds_a_table(path: Path, reading: Reading, text: Wanted) -> bool:
    """Spreadsheets save tables as .txt too. Those have a header, or else a tab on every line."""
    lines = itertools.islice(read_lines(path, reading.encoding), csv_header.WITHIN)
    top = [line for line in lines if line.strip()]
    headers = [re.split(f"[{csv_header.DELIMITERS}]", line) for line in top[:1] if not _PROSE.search(line)]
    headers += [line.split("\t") for line in top if "\t" in line]  # It may have a title above it.
    names_the_texts = any(text.matches([cell.strip().strip('"') for cell in cells]) for cells in headers)
    return bool(reading.delimiter) or names_the_texts or all("\t" in line for line in top)


class PlainLines(Table):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._encoding, self.columns = path, reading.encoding, ["text"]
        filled = (number for number, line in enumerate(read_lines(path, self._encoding), 1) if line.strip())
        self.count = max(filled, default=0)
        if not self.count:
            raise FatalError(f"{path} is empty.")

    def rows(self) -> Iterator[Row]:
        """An empty line is a row too, so that the output's rows can be joined to the lines by their number."""
        for number, line in enumerate(itertools.islice(read_lines(self.path, self._encoding), self.count), 1):
            yield Row(number, [line.rstrip("\r\n")])
