"""The caller's own ids, which come back with the answers."""

import math
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.wire.message import Id

_LONGEST = 256


def checked(value: Any) -> Id:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if (value is None or is_number or isinstance(value, str)) and len(str(value)) <= _LONGEST:
        return value
    raise RequestError(
        Kind.INVALID_PARAMETER, f"id must be a number, or a string of up to {_LONGEST} characters.", value
    )


def split(items: list[Any]) -> tuple[list[Any], dict[int | None, Id]]:
    """Takes the id out of each item that is like {"id": 7, "text": "A text."}."""
    found: dict[int | None, Id] = {}
    for position, item in enumerate(items):
        if isinstance(item, dict) and "id" in item:
            found[position] = checked(item["id"])
    if found:
        items = [_without_id(item) if position in found else item for position, item in enumerate(items)]
    return items, found


def _without_id(item: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in item.items() if name != "id"}
