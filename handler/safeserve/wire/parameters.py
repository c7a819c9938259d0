"""A classification request's parameters, as transformers' pipelines spell them, and checks for any value."""

from collections.abc import Mapping
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Options

_KNOWN = ("top_k", "return_all_scores", "function_to_apply", "truncate", "truncation", "max_length")
# These tell other servers how to batch or queue. They cannot change an answer.
WITHOUT_EFFECT = ("padding", "batch_size", "wait_for_model", "use_cache")
TRUNCATION = {"longest_first": True, "only_first": True, "do_not_truncate": False, "true": True, "false": False}


def read_options(given: dict[str, Any], default: Options) -> Options:
    for name in given:
        if name not in _KNOWN and name not in WITHOUT_EFFECT:
            raise RequestError(Kind.INVALID_PARAMETER, f"Unknown parameter. The known are: {', '.join(_KNOWN)}.", name)
    every = flag(given, "return_all_scores") and "top_k" not in given
    cuts = {flag(given, name, TRUNCATION) for name in ("truncate", "truncation")} - {None}
    if len(cuts) > 1:
        raise RequestError(Kind.INVALID_PARAMETER, "truncate and truncation disagree. Send one of them.")
    function = given.get("function_to_apply")
    if function is not None and (
        not isinstance(function, str) or function.lower() not in ("softmax", "sigmoid", "none")
    ):
        raise RequestError(Kind.INVALID_PARAMETER, "function_to_apply must be softmax, sigmoid or none.", function)
    several = every or "top_k" in given
    return Options(
        top_k=whole(given, "top_k") if several else 1,
        best_only=not several,
        ranked=not every,
        function=function and function.lower(),
        truncate=bool(cuts.pop()) if cuts else default.truncate,
        max_tokens=whole(given, "max_length"),
    )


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
