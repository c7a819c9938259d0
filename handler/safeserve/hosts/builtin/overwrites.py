"""Tells a folder in a store that has been replaced from one that is half overwritten.

No pause shows that a copy has ended, and a new body may well fit the old head, or serve without one. What does show it
is that no file of the version before is left as it was, and that none is missing.
"""

import contextlib
import dataclasses
import pickle
import shlex
from pathlib import Path

from safeserve.checkpoint import calibration
from safeserve.checkpoint.contents import TOKENIZER_NAMES, is_model_file
from safeserve.checkpoint.files import read_shapes
from safeserve.checkpoint.folder import LINEAR_HEAD, SETFIT_HEAD
from safeserve.checkpoint.locate import find_root
from safeserve.core.errors import FatalError
from safeserve.hosts.builtin.version import Origin, Stamp

_WEIGHTS = (".safetensors", ".bin")
# Which of these a model has depends on the library's version. Without any, it does not load.
_INTERCHANGEABLE = set(TOKENIZER_NAMES) - {"tokenizer_config.json", "chat_template.jinja"}


class Watched:
    """One folder or archive of a store."""

    def __init__(self, address: str) -> None:
        self.origin, self._folder = Origin(address), Path(address)
        self._whole: Stamp = frozenset()  # the model's files, when they were last of one version
        self._lacking: Stamp = frozenset()  # the same, when they were last refused for a missing one

    def take_up(self, found: Origin) -> None:
        """For files that have come to rest."""
        self.origin = dataclasses.replace(found, fault=self._fault(found.stamp or frozenset()))

    def _fault(self, stamp: Stamp) -> str | None:
        root = self._root()
        now = frozenset(each for each in stamp if self._counts(each[0], root))
        kept, before = _paths(now & self._whole), _paths(self._whole)
        touch = f"find {shlex.quote(str(self._folder))}/ -exec touch {{}} +"
        # Files that are only added complete a first copy, unless they would be read in place of other weights.
        weighted = {path.parent for path in kept if path.name == "pytorch_model.bin"}
        rivals = {path for path, _ in now if path.name == "model.safetensors" and path.parent in weighted} - before
        if kept and (changed := (before - kept) | rivals):
            new, old = (_weights_first(paths).relative_to(self._folder) for paths in (changed, kept))
            return (
                f"In {self._folder}, {new} has changed and {old} has not, so it may hold parts of two versions. Copy "
                f"the whole model, and remove what is left of the old one. If the files belong together, run: {touch}"
            )
        complete = all(map(_is_complete, _paths(now)))
        touched = complete and _paths(now) == _paths(self._lacking) and now.isdisjoint(self._lacking)
        if (missing := _needed(before) - _needed(_paths(now))) and not touched:
            self._lacking = now if complete else frozenset()
            return (
                f"{self._folder} has no {min(missing)}, which the version before had, so its copy may not have ended. "
                f"If the new version has none, run: {touch}"
            )
        if complete:
            self._whole, self._lacking = now, frozenset()
        return None

    def _root(self) -> Path:
        try:
            return find_root(self._folder)
        except FatalError:
            return self._folder

    def _counts(self, path: Path, root: Path) -> bool:
        """A calibration is bound to its weights, and what a training run keeps below the model is not served."""
        parts = path.relative_to(root if path.is_relative_to(root) else self._folder).parts
        if "code" in parts[:-1]:
            return True
        unserved = any(part.startswith(("checkpoint-", "onnx", "openvino")) for part in parts[:-1])
        return is_model_file(path.name) and path.name != calibration.FILE_NAME and not unserved


def _paths(stamp: Stamp) -> set[Path]:
    return {path for path, _ in stamp}


def _needed(paths: set[Path]) -> set[str]:
    """The names of the files without which a model may still load, and then answer otherwise."""
    weights = {path for path in paths if path.name != LINEAR_HEAD and set(path.suffixes) & set(_WEIGHTS)}
    return {path.name for path in paths - weights} - _INTERCHANGEABLE


def _weights_first(paths: set[Path]) -> Path:
    return min(paths, key=lambda path: (path.suffix not in (*_WEIGHTS, ".pkl"), path))


def _is_complete(path: Path) -> bool:
    """A file that is still being written will change again, and that is no second version."""
    with contextlib.suppress(FatalError, OSError):
        if path.suffix in _WEIGHTS and is_model_file(path.name):
            read_shapes(path)
        elif path.name == SETFIT_HEAD:
            content = path.read_bytes()
            return content.endswith(pickle.STOP) or content[:1] not in (b"", pickle.PROTO)
        elif path.suffix == ".json" and is_model_file(path.name):
            return path.read_bytes().rstrip().endswith((b"}", b"]"))
        return True
    return False
