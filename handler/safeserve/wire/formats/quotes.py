"""Finds the rows of a CSV or TSV that a stray quote has run together.

The csv module objects only to a quote that never closes. One that opens `"Great film` and meets the inches of `27"` two
rows later makes one cell of all that lies between.
"""

import csv
import re
from collections.abc import Sequence

_LINE_BREAK = re.compile(r"[\r\n]+")


def allow_cells_of(characters: int) -> None:
    """The csv module has one limit for the whole process, so each reader has to bound its rows by itself."""
    csv.field_size_limit(max(csv.field_size_limit(), characters))


class StrayQuotes:
    def __init__(self, delimiter: str, width: int, tabbed: bool, spaced: bool = False) -> None:
        """Many writers of TSV know no quoting. CSV has it by definition, so there it takes more to doubt a quote."""
        self._delimiter, self._width, self._tabbed, self._spaced = delimiter, width, tabbed, spaced
        self._likely: int | None = None
        self._possible: int | None = None
        self._has_true_breaks = False

    def look_at(self, line: int, cells: Sequence[str]) -> None:
        row = self._delimiter.join(cells)
        if "\n" not in row and "\r" not in row:
            return
        lines = _LINE_BREAK.split(row)
        fits = [each.count(self._delimiter) == self._width - 1 for each in lines]
        if self._tabbed:
            if self._width == 1 or (any(fits) and any(self._delimiter in cell for cell in cells)):
                self._likely = self._likely or line
        # A stray quote opens in one row and closes in another, so at least those two lines fit the header.
        elif self._width == 1 or not (fits[0] and fits[-1]) or any(map(self._is_prose, (lines[0], lines[-1]))):
            self._has_true_breaks = True
        elif len(lines) > 2 and all(fits):
            self._likely = self._likely or line
        elif lines[0].endswith(self._delimiter) and not lines[-1].endswith(self._delimiter):  # as after "Hello,"
            self._has_true_breaks = True
        else:
            self._possible = self._possible or line

    @property
    def line(self) -> int | None:
        """Where a doubtful row starts, once all have been looked at. True breaks show that the writer knew quoting."""
        return self._likely or (None if self._has_true_breaks else self._possible)

    def _is_prose(self, line: str) -> bool:
        return not self._spaced and self._delimiter in ",;" and f"{self._delimiter} " in line
