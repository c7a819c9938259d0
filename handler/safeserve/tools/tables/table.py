"""What every kind of file gives: named columns, and rows that can be read more than once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.core.breaks import Span
from safeserve.core.errors import FatalError
from safeserve.wire.formats import csv_header
from safeserve.wire.formats.csv_header import TopRow, trimmed

_SHOWN = 12  # columns

Spans = Callable[[], Iterator[Sequence[Span | None]]]  # for each row, its pieces; None for a row that has no answer


class Row(NamedTuple):
    line: int  # where it starts; in Parquet, its number from 1
    cells: Sequence[Any]  # one for each column
    source: str | None = None  # a JSON line as it was written
    typed: Mapping[int, tuple[Any, str]] = {}  # by column, a workbook's numbers and dates, each with its format


class Wanted(NamedTuple):
    """A column that a command needs."""

    option: str  # the flag that names it
    names: tuple[str, ...]  # the user's, or else the usual ones

    def matches(self, columns: Sequence[str]) -> list[int]:
        exact = [place for place, column in enumerate(columns) if (column,) == self.names]
        wanted = set(map(plain_name, self.names))
        return exact or [place for place, column in enumerate(columns) if plain_name(column) in wanted]


@dataclass(frozen=True)
class Reading:
    """What a file does not say about itself."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool = True
    sure_of_quotes: bool = field(default=False, repr=False)  # It changes no row, so a journal's key leaves it out.
    sheet: str | None = field(default=None, repr=False)  # The key has it apart, and only where it is given.


class CsvForm(NamedTuple):
    """How a spreadsheet has saved a file, and so how it expects to find one."""

    delimiter: str
    decimal_commas: bool


class Table(ABC):
    """Opening one reads it through, so that a fault at its end is known before any work is done."""

    path: Path
    columns: list[str]
    count: int  # of rows
    unit = "line"
    saved_as: CsvForm | None = None  # for a CSV or TSV
    opened_in_excel = False  # That takes UTF-8 without a byte-order mark for another encoding.

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def in_pieces(self, place: int, spans: Spans) -> "Table":
        """With a row for each piece, which stands in this column in place of the whole text."""
        return _InPieces(self, place, spans)

    def find(self, wanted: Wanted) -> int:
        found = wanted.matches(self.columns)
        if not found:
            raise no_such_column(self.path, wanted, self.columns)
        if len(found) > 1:
            names = [self.columns[place] for place in found]
            remedy = f"Choose with {wanted.option}." if len(set(names)) == len(names) else "Rename one."
            raise FatalError(f"{self.path} has the columns {listed(names)}, and either may be meant. {remedy}")
        return found[0]


class _InPieces(Table):
    def __init__(self, whole: Table, place: int, spans: Spans) -> None:
        self._whole, self._place, self._spans = whole, place, spans
        self.path, self.columns, self.unit, self.count = whole.path, whole.columns, whole.unit, sum(map(len, spans()))
        self.saved_as, self.opened_in_excel = whole.saved_as, whole.opened_in_excel

    def rows(self) -> Iterator[Row]:
        for row, spans in zip(self._whole.rows(), self._spans(), strict=True):
            for span in spans:
                cells = list(row.cells)
                cells[self._place] = self._piece(cells[self._place], span)
                yield Row(row.line, cells, typed=row.typed)

    def _piece(self, text: Any, span: Span | None) -> Any:
        if span is None:
            return text
        # A CSV's own cells are written as they are, but a piece may start like a formula where its text did not.
        return NewText(text[slice(*span)]) if span[0] else text[: span[1]]


class NewText(str):
    """A cell that the input did not have in this form."""


class WrittenNumber(float):
    """A JSON number, which may have more digits than a float keeps."""

    def __init__(self, text: str) -> None:
        self.text = text


def find_header(tops: list[list[TopRow]], text: Wanted) -> TopRow | None:
    def is_header(cells: list[str], above: list[TopRow]) -> bool:
        """A row above it has to be narrower. Otherwise that is the header, and this only has a cell like "text"."""
        return bool(text.matches(cells)) and all(len(trimmed(row.cells)) < len(trimmed(cells)) for row in above)

    return csv_header.find(tops, is_header)


def plain_name(name: str) -> str:
    return name.strip().casefold().replace(" ", "_").replace("-", "_")


def listed(names: Sequence[str], last: str = "and") -> str:
    shown = [repr(name[:40]) for name in names[:_SHOWN]]
    if len(names) > _SHOWN:
        shown.append(f"{len(names) - _SHOWN} more")
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else "".join(shown) or "none"


def no_such_column(path: Path, wanted: Wanted, columns: Sequence[str], hint: str = "") -> FatalError:
    message = f"{path} has no column named {listed(wanted.names, 'or')}. Its columns are {listed(columns)}."
    return FatalError(f"{message} Name the right one with {wanted.option}. {hint}".strip())
