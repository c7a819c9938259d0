"""What a tokenizer.json needs, so that a version of the tokenizers library before 0.20 means the same by it."""

from collections.abc import Iterator
from typing import Any

Described = dict[str, Any]  # a tokenizer.json, or one of its components


def why_unreadable(described: Described, release: tuple[int, ...]) -> str | None:
    """Such a version would refuse the file, or else ignore a key and give other tokens."""
    if release >= (0, 20):
        return None
    if any(part["type"] == "ByteLevel" for part in _components(described.get("normalizer"))):
        return "has a ByteLevel normalizer"
    for part in _components(described):
        if part["type"] == "BPE" and any(" " in "".join(each) for each in part["merges"] if not isinstance(each, str)):
            return "has merges with spaces in them"
        if part["type"] == "BPE" and part.get("ignore_merges") and release < (0, 19):
            return "sets ignore_merges"
    whole = (part for part in _components(described.get("pre_tokenizer")) if part.get("split") is False)
    return "has a Metaspace that does not split" if any(whole) and release < (0, 19) else None


def rewrite(described: Described) -> None:
    """In place."""
    for part in _components(described):
        if part["type"] == "Metaspace":
            part.setdefault("add_prefix_space", part.get("prepend_scheme") != "never")
        if part["type"] == "BPE":
            part["merges"] = [each if isinstance(each, str) else " ".join(each) for each in part["merges"]]


def _components(part: Any) -> Iterator[Described]:
    if isinstance(part, list):
        for inner in part:
            yield from _components(inner)
    elif isinstance(part, dict):
        if "type" in part:
            yield part
        yield from _components([inner for name, inner in part.items() if name not in ("vocab", "merges")])
