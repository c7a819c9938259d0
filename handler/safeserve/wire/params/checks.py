"""Checks for any parameter's value."""

from collections.abc import Mapping
from typing import Any

from safeserve.core.errors import Kind, RequestError

# These tell other servers how to batch or queue. They cannot change an answer.
WITHOUT_EFFECT = ("padding", "batch_size", "wait_for_model", "use_cache")
TRUNCATION = {
    **dict.fromkeys(("true", "longest_first", "only_first", "only_second"), True),
    **dict.fromkeys(("false", "do_not_truncate"), False),
}


def choice(given: dict[str, Any], name: str, *words: str) -> str | None:
    if (value := given.get(name)) is None:
        return None
    if isinstance(value, str) and value.lower() in words:
        return value.lower()
    raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be {', '.join(words[:-1])} or {words[-1]}.", value)


def flag(given: dict[str, Any], name: str, words: Mapping[str, bool] = {}) -> bool | None:
    value = given.get(name)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in words:
        return words[value.lower()]
    raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be true or false.", value)


def whole(given: dict[str, Any], name: str, least: int = 1, most: int | None = None) -> int | None:
    value = given.get(name)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or (type(value) is int and value >= least and (most is None or value <= most)):
        return value
    span = f"from {least:,} up" if most is None else f"from {least:,} to {most:,}"
    raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be a whole number {span}, or null.", value)


def number(given: dict[str, Any], name: str, least: float, most: float) -> float:
    if type(value := given[name]) in (int, float) and least <= value <= most:
        return float(value)
    raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be a number from {least:g} to {most:g}.", value)
