"""Finds the header of a CSV, in a request's body or in a file. The separator is the one that reveals it."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safeserve.core.errors import FatalError, RequestError

DELIMITERS = ",;\t|"
NO_SEPARATOR = "\ud800"  # half an emoji, which decoded text never holds
EXCELS_HINT = re.compile(r'"?sep=([,;\t|])"?(?=[\r\n])')
WITHIN = 20  # rows; a report may have a title above its table

Rows = Iterator[tuple[int, list[str]]]  # those that are not blank, each with the line that it starts on


class TopRow(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def top_rows(rows: Rows, delimiter: str) -> list[TopRow]:
    """Up to the first that this delimiter cannot explain. Under the wrong one, quotes land in the wrong places."""
    found = []
    with contextlib.suppress(RequestError, FatalError):
        for line, cells in itertools.islice(rows, WITHIN):
            found.append(TopRow(delimiter, line, cells))
    return found


def find(tops: list[list[TopRow]], is_header: Callable[[list[str], list[TopRow]], bool]) -> TopRow | None:
    """The highest, and then the widest. `is_header` takes a row's cells, and the rows above it."""
    headers = [row for top in tops for place, row in enumerate(top) if is_header(row.cells, top[:place])]
    return max(headers, key=lambda row: (-row.line, len(row.cells)), default=None)


def trimmed(cells: list[str]) -> list[str]:
    """Spreadsheets pad a row with empty cells."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
