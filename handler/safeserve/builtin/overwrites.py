"""Tells a folder in a store that has been replaced from one that is half overwritten.

No pause shows that a copy has ended, and a new body may well fit the old head. What does show it is that no file of
the version before is left as it was.
"""

import contextlib
import dataclasses
import pickle
import shlex
from pathlib import Path

from safeserve.builtin.version import Origin, Stamp
from safeserve.checkpoint import calibration
from safeserve.checkpoint.contents import is_model_file
from safeserve.checkpoint.files import read_shapes
from safeserve.checkpoint.folder import SETFIT_HEAD
from safeserve.core.errors import FatalError

_WEIGHTS = (".safetensors", ".bin")


class Watched:
    """One folder or archive of a store."""

    def __init__(self, address: str) -> None:
        self.origin, self._folder = Origin(address), Path(address)
        self._whole: Stamp = frozenset()  # the model's files, when they were last of one version

    def take_up(self, found: Origin) -> None:
        """For files that have come to rest."""
        self.origin = dataclasses.replace(found, fault=self._fault(found.stamp or frozenset()))

    def _fault(self, stamp: Stamp) -> str | None:
        now = frozenset(each for each in stamp if self._counts(each[0]))
        kept, before = {path for path, _ in now & self._whole}, {path for path, _ in self._whole}
        # Files that are only added complete a first copy, unless they would be read in place of other weights.
        weighted = {path.parent for path in kept if path.name == "pytorch_model.bin"}
        rivals = {path for path, _ in now if path.name == "model.safetensors" and path.parent in weighted} - before
        if kept and (changed := (before - kept) | rivals):
            new, old = (_weights_first(paths).relative_to(self._folder) for paths in (changed, kept))
            return (
                f"In {self._folder}, {new} has changed and {old} has not, so it may hold parts of two versions. Copy "
                f"the whole model, and remove what is left of the old one. If the files do belong together, run: "
                f"find {shlex.quote(str(self._folder))}/ -exec touch {{}} +"
            )
        if all(_is_complete(path) for path, _ in now):
            self._whole = now
        return None

    def _counts(self, path: Path) -> bool:
        """A calibration is bound to its weights, and what a training run keeps below the model is not served."""
        parts = path.relative_to(self._folder).parts
        if "code" in parts[:-1]:
            return True
        unserved = any(part.startswith(("checkpoint-", "onnx", "openvino")) for part in parts[:-1])
        return is_model_file(path.name) and path.name != calibration.FILE_NAME and not unserved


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
        return True
    return False
