"""What every kind of file gives: named columns, and rows that can be read more than once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.core.errors import FatalError

_SHOWN = 12  # columns


class Row(NamedTuple):
    line: int  # where it starts; in Parquet, its number from 1
    cells: Sequence[Any]  # one for each column
    source: str | None = None  # a JSON line as it was written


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


class CsvForm(NamedTuple):
    """How a spreadsheet has saved a file, and so how it expects to find one."""

    delimiter: str
    marked: bool  # It would take UTF-8 without a byte-order mark for another encoding.


class Table(ABC):
    """Opening one reads it through, so that a fault at its end is known before any work is done."""

    path: Path
    columns: list[str]
    count: int  # of rows
    unit = "line"
    saved_as: CsvForm | None = None  # for a CSV or TSV

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def find(self, wanted: Wanted) -> int:
        found = wanted.matches(self.columns)
        if not found:
            raise no_such_column(self.path, wanted, self.columns)
        if len(found) > 1:
            names = [self.columns[place] for place in found]
            remedy = f"Choose with {wanted.option}." if len(set(names)) == len(names) else "Rename one."
            raise FatalError(f"{self.path} has the columns {listed(names)}, and either may be meant. {remedy}")
        return found[0]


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
