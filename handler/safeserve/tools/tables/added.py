"""The columns that are added to a user's rows."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

Added = Sequence[Any]  # one row's cells; None where it has no value


class Content(Enum):
    TEXT = auto()
    NUMBER = auto()
    WHOLE = auto()
    FLAG = auto()
    TEXTS = auto()
    VECTOR = auto()
    JSON = auto()


class Column(NamedTuple):
    name: str
    content: Content
    size: int = 0  # of a vector
    about: Mapping[str, str] = {}  # how its values were made, for a format that can say so

    @property
    def headings(self) -> list[str]:
        """A CSV has a column for each number of a vector."""
        return [f"{self.name}_{place}" for place in range(self.size)] or [self.name]


def beside(theirs: Sequence[str], ours: Sequence[Column]) -> list[Column]:
    """Ours, each under a name that no other has. A file's own `label` stays, and ours is `predicted_label`."""
    taken, renamed = {name.strip().casefold() for name in theirs}, []
    for column in ours:
        while taken & (names := {name.casefold() for name in (column.name, *column.headings)}):
            column = column._replace(name=f"predicted_{column.name}")
        taken |= names
        renamed.append(column)
    return renamed
