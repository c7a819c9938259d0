"""JSON Lines: an object on each line, whose keys are the columns."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safeserve.core.errors import FatalError
from safeserve.tools.tables.table import Reading, Row, Table
from safeserve.tools.tables.text_lines import read_lines

_MOST_COLUMNS = 10_000


class JsonLines(Table):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._encoding, self.count = path, reading.encoding, 0
        keys: dict[str, None] = {}
        for _, _, value in self._objects():
            keys |= dict.fromkeys(value)
            self.count += 1
            if len(keys) > _MOST_COLUMNS:
                raise FatalError(f"The lines of {path} have more than {_MOST_COLUMNS:,} different keys between them.")
        if not self.count:
            raise FatalError(f"{path} is empty.")
        self.columns = list(keys)

    def rows(self) -> Iterator[Row]:
        for line, source, value in self._objects():
            yield Row(line, list(map(value.get, self.columns)), source)

    def _objects(self) -> Iterator[tuple[int, str, dict[str, Any]]]:
        # Not strict: a tab typed inside a string can only mean itself.
        decoder = json.JSONDecoder(object_pairs_hook=_unique, strict=False)
        for line, text in enumerate(read_lines(self.path, self._encoding), 1):
            if not (source := text.strip()):
                continue
            try:
                if not isinstance(value := decoder.decode(source), dict):
                    raise ValueError("it is not an object")
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise FatalError(
                    f"Line {line:,} of {self.path} cannot be read: {cause}. Each line has to hold one whole JSON "
                    'object, such as {"text": "A text."}. `jq -c .` and, for a list, `jq -c .[]` write that.'
                ) from None
            yield line, source, value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {repeated[:40]!r} twice")
    return found
