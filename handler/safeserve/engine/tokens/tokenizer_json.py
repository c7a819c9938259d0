"""Lets an old version of the tokenizers library read the tokenizer.json of a new one."""

from typing import Any

import tokenizers

from safeserve.diagnostics.stack import release

OLD = release(tokenizers.__version__) < (0, 20)


def suit_installed_version(described: dict[str, Any]) -> None:
    """In place."""
    if OLD:
        _for_old_tokenizers(described)


def _for_old_tokenizers(part: Any) -> None:
    if isinstance(part, dict):
        if part.get("type") == "Metaspace":
            part.setdefault("add_prefix_space", part.get("prepend_scheme") != "never")
        if part.get("type") == "BPE":
            part["merges"] = [each if isinstance(each, str) else " ".join(each) for each in part["merges"]]
        for name, inner in part.items():
            if name not in ("vocab", "merges"):
                _for_old_tokenizers(inner)
    elif isinstance(part, list):
        for inner in part:
            _for_old_tokenizers(inner)
