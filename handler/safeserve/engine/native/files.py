"""Where the mode native keeps its stored answers and its laid-out weights.

The cache has both. An archive has only code/safeserve-native/answers.arrays, since the weights are quick to lay out.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from safeserve.cache import array_file, prebuilt, store
from safeserve.cache.array_file import ArrayFile, Arrays
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.identity import Identity
from safeserve.checkpoint.locate import ADAPTER_CONFIG
from safeserve.core import extras, machine
from safeserve.core.files import key
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings, size
from safeserve.diagnostics import stack
from safeserve.engine import fingerprint
from safeserve.engine.native.answers import Answers
from safeserve.families import head_of


class NativeFiles:
    def __init__(self, checkpoint: Checkpoint, files: Identity, settings: Settings) -> None:
        # Stored answers hold only for the same values of all of these.
        self.subject = {"files": files.digest, "task": checkpoint.task, "max_input_tokens": settings.max_input_tokens}
        self.checkpoint, self._carried = checkpoint, checkpoint.code / prebuilt.NATIVE_FOLDER
        self._root = store.chosen_root(settings.cache_dir)
        existing = filter(os.path.exists, (self._root, store.fallback_root()))
        self._readable = [each for each in existing if not store.problem_with(each)]
        self._cache_size = size(settings.cache_size)
        here = (fingerprint.code_digest(), machine.instruction_sets())
        limits = settings.max_total_tokens, settings.max_batch_prefill_tokens, settings.max_batch_total_tokens
        chosen = settings.precision, settings.batch_tokens, limits
        self._answers_entry = identity.glance(checkpoint)
        libraries = stack.installed_version("transformers"), extras.has_torch()
        self._answers_key = key("answers", self.subject, here, chosen, libraries)
        # Only what the layout depends on, so that versions with another head, calibration or limit share one file.
        paths, adapter = checkpoint.weights.files, checkpoint.adapter
        paths = [*paths, *adapter.weights.files, adapter.folder / ADAPTER_CONFIG] if adapter else paths
        weights = [files.sums[path] for path in paths]
        self._weights_key = key(
            "weights", weights, checkpoint.config, head_of(checkpoint), checkpoint.scored_tokens, here
        )

    def cached_answers(self, backend: Backend) -> Answers | None:
        file = self._from_cache(self._answers_name(backend), array_file.read, self._answers_entry)
        return Answers.from_file(file, self.subject, self.checkpoint) if file else None

    def carried_answers(self, backend: Backend) -> Answers | None:
        file = None if backend is Backend.TORCH else array_file.read(self._carried / prebuilt.ANSWERS)
        return Answers.from_file(file, self.subject, self.checkpoint) if file else None

    def keep_answers(self, recorded: Answers, backend: Backend) -> None:
        """Raises OSError."""
        self._keep(self._answers_name(backend), recorded.as_file(self.subject), self._answers_entry)

    def _answers_name(self, backend: Backend) -> str:
        """Those for torch's operations may be in 16 bits, and have a text for each graph."""
        return key(self._answers_key, backend is Backend.TORCH)

    def weights(self, variant: object, lay_out: Callable[[], Arrays]) -> ArrayFile:
        """Mapped from the cache. Where that has no room, they stay in this process's memory.

        `variant` has whatever else the result depends on, such as the precision.
        """
        name = key(self._weights_key, variant)
        if found := self._from_cache(name, array_file.mapped):
            return found
        fresh = ArrayFile({}, lay_out())
        if sum(each.nbytes for each in fresh.arrays.values()) < self._cache_size:
            with contextlib.suppress(OSError):
                self._keep(name, fresh)
        return self._from_cache(name, array_file.mapped) or fresh

    def _from_cache(self, name: str, read: Callable[[Path], ArrayFile | None], entry: str = "") -> ArrayFile | None:
        for path in (_path(root, name, entry) for root in self._readable):
            if (file := read(path)) and file.about.get("key") == name:  # Its place alone does not make it ours.
                with contextlib.suppress(OSError):
                    os.utime(path.parent)  # so that it is not evicted
                return file
        return None

    def _keep(self, name: str, file: ArrayFile, entry: str = "") -> None:
        problem = OSError("there is no usable cache folder")
        for root in store.usable_roots(self._root):
            if root not in self._readable:
                self._readable.append(root)
            path = _path(root, name, entry)
            try:
                array_file.write(path, file.about | {"key": name}, file.arrays)
                return store.trim(path.parent, self._cache_size)
            except OSError as error:
                problem = error
        raise problem


def _path(root: Path, name: str, entry: str) -> Path:
    return root / store.FORMAT / (entry or name) / f"{name}.arrays"
