"""Finds the rows of a CSV or TSV that a stray quote has run together.

The csv module objects only to a quote that never closes. One that opens `"Great film` and meets the inches of `27"` two
rows later makes one cell of all that lies between.
"""

import csv
import re
from collections.abc import Sequence

_LINE_BREAK = re.compile(r"[\r\n]+")
_PROSE = re.compile(r"[,;] ")


def allow_cells_of(characters: int) -> None:
    """The csv module has one limit for the whole process, so each reader has to bound its rows by itself."""
    csv.field_size_limit(max(csv.field_size_limit(), characters))


class StrayQuotes:
    def __init__(self, delimiter: str, width: int, tabbed: bool, spaced: bool = False) -> None:
        """Many writers of TSV know no quoting. CSV has it by definition, so there it takes more to doubt a quote."""
        self._delimiter, self._width, self._tabbed, self._spaced = delimiter, width, tabbed, spaced
        self._first: int | None = None
        self._has_true_breaks = False

    def look_at(self, line: int, cells: Sequence[str]) -> None:
        row = self._delimiter.join(cells)
        if "\n" not in row and "\r" not in row:
            return
        if self._could_be_rows(_LINE_BREAK.split(row)):
            self._first = self._first or line
        else:
            self._has_true_breaks = True

    @property
    def line(self) -> int | None:
        """Where the first doubtful row starts, once all have been looked at."""
        return self._first if self._tabbed or not self._has_true_breaks else None

    def _could_be_rows(self, lines: list[str]) -> bool:
        """A stray quote opens in one row and closes in another, so at least those two lines fit the header."""
        if not all(each.count(self._delimiter) == self._width - 1 for each in (lines[0], lines[-1])):
            return False
        is_prose = not self._spaced and self._delimiter in ",;" and bool(_PROSE.search(lines[-1]))
        return self._tabbed or (self._width > 1 and not is_prose)
