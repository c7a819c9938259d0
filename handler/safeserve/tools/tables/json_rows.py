"""JSON objects whose keys are the columns: one on each line, or all in one array."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safeserve.core.errors import FatalError
from safeserve.tools.tables.table import Reading, Row, Table, WrittenNumber
from safeserve.tools.tables.text_lines import open_text, read_lines
from safeserve.wire.formats.media import MARK

_MOST_COLUMNS = 10_000
_LARGEST_ARRAY = 2**28  # characters. It is read whole.

_Objects = Iterator[
    tuple[int, str | None, dict[str, Any]]
]  # each with its line, and as it was written if that is known


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {repeated[:40]!r} twice")
    return found


# Not strict: a tab typed inside a string can only mean itself.
_decode = json.JSONDecoder(object_pairs_hook=_unique, parse_float=WrittenNumber, strict=False).decode


def holds_an_array(path: Path, reading: Reading) -> bool:
    with open_text(path, reading.encoding) as file:
        return file.read(4096).removeprefix(MARK).lstrip().startswith("[")


class _JsonRows(Table):
    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0
        keys: dict[str, None] = {}
        for _, _, value in self._objects():
            keys |= dict.fromkeys(value)
            self.count += 1
            if len(keys) > _MOST_COLUMNS:
                raise FatalError(f"The rows of {path} have more than {_MOST_COLUMNS:,} different keys between them.")
        if not self.count:
            raise FatalError(f"{path} is empty.")
        self.columns = list(keys)

    def rows(self) -> Iterator[Row]:
        for line, source, value in self._objects():
            yield Row(line, list(map(value.get, self.columns)), source)

    @abstractmethod
    def _objects(self) -> _Objects: ...


class JsonLines(_JsonRows):
    def __init__(self, path: Path, reading: Reading) -> None:
        self._encoding = reading.encoding
        super().__init__(path)

    def _objects(self) -> _Objects:
        for line, text in enumerate(read_lines(self.path, self._encoding), 1):
            if not (source := text.strip()):
                continue
            try:
                if not isinstance(value := _decode(source), dict):
                    raise ValueError("it is not an object")
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise FatalError(
                    f"Line {line:,} of {self.path} cannot be read: {cause}. The file has to hold one array, or on each "
                    'line one whole object, such as {"text": "A text."}. `jq -c .` writes that.'
                ) from None
            yield line, source, value


class JsonArray(_JsonRows):
    unit = "item"

    def __init__(self, path: Path, reading: Reading) -> None:
        """Items that are bare texts get the column `text`."""
        with open_text(path, reading.encoding) as file:
            text = file.read(_LARGEST_ARRAY + 1)
        if len(text) > _LARGEST_ARRAY:
            raise FatalError(f"{path} is an array of over {_LARGEST_ARRAY:,} characters. Use JSON Lines: `jq -c .[]`.")
        try:
            items = _decode(text.removeprefix(MARK).removesuffix("\x1a"))
        except (ValueError, RecursionError) as error:
            raise FatalError(f"{path} cannot be read as one JSON array: {error}.") from None
        self._items = [each if isinstance(each, dict) else {"text": each} for each in items]
        super().__init__(path)

    def _objects(self) -> _Objects:
        return ((number, None, value) for number, value in enumerate(self._items, 1))
