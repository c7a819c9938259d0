"""How one set of request parameters overrides another."""

from collections.abc import Mapping
from typing import Any

# Each of these says the same as another parameter, in another way.
_SAME_AS = {
    **dict.fromkeys(("prompt_name", "input_type"), "prompt"),
    "return_all_scores": "top_k",
    "raw_scores": "function_to_apply",
    "truncation": "truncate",
    "response_format": "grammar",
}


def turns_off(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, str) and value.lower() == "none")


def overridden(
    defaults: Mapping[str, Any], given: Mapping[str, Any], aliases: Mapping[str, str] = {}
) -> dict[str, Any]:
    """`given`, and those of the defaults on which it says nothing."""

    def topic(written: str) -> str:
        name = aliases.get(written, written)
        return _SAME_AS.get(name, name)

    settled = set(map(topic, given))
    if "split" in given and turns_off(given["split"]):
        settled.add("merge")
    return {name: value for name, value in defaults.items() if topic(name) not in settled} | dict(given)
