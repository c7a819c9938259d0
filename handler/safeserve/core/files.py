"""Digests, small JSON files that several processes share, and the errors of writing."""

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safeserve.core.errors import FatalError


def key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_json(path: Path, value: Any) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


@contextlib.contextmanager
def writing(path: Path, then: str = "") -> Iterator[None]:
    """Names the file in an error, which a write to a full disk does not. `then` says what to do afterwards."""
    try:
        yield
    except OSError as error:
        remedy = f" Free some space on its disk{then}." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise FatalError(f"{path} cannot be written: {error.strerror or error}.{remedy}") from None
