"""Which files a model is made of, and what they held when it was proven."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from safeserve.checkpoint import calibration
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.locate import ADAPTER_CONFIG
from safeserve.checkpoint.modules import module_folders
from safeserve.core.errors import FatalError
from safeserve.core.files import key, sha256

# By name, since a folder may also hold logs and results, which are free to change.
_DESCRIPTIONS = (
    *("config.json", "*_config.json", "config_se*.json", "modules.json", "*.index.json", "model-config.yaml"),
    *("tokenizer*.json", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("*.model", "*.spm", "*.codes", "index_to_name.json"),
)
_REMEDY = "Put it back, or restart the server to serve the new files."


@dataclass(frozen=True)
class Identity:
    """A model's files, as the first engine found them."""

    sums: dict[Path, str] = field(default_factory=dict)  # SHA-256
    stamps: dict[Path, tuple[int, ...] | None] = field(default_factory=dict)

    @functools.cached_property
    def digest(self) -> str:
        """The same for a copy of the folder, wherever that is."""
        return key(sorted((path.name, digest) for path, digest in self.sums.items()))

    @property
    def version(self) -> str:
        return self.digest[:12]


def model_files(checkpoint: Checkpoint) -> list[Path]:
    folders, files = {checkpoint.root, checkpoint.body}, set(checkpoint.weights.files)
    if isinstance(checkpoint.tokenizer, Path):
        folders.add(checkpoint.tokenizer)
    if checkpoint.adapter:
        folders.add(checkpoint.adapter.folder)
        files.update(checkpoint.adapter.weights.files)
    if checkpoint.sentence:
        folders.add(checkpoint.sentence.folder)
        for module in set(module_folders(checkpoint.sentence.modules)) - {checkpoint.root, checkpoint.body}:
            files.update(module.rglob("*"))
    if checkpoint.head:
        files.add(checkpoint.head)
    if checkpoint.calibration:
        files.add(checkpoint.root / calibration.FILE_NAME)
    patterns = (*_DESCRIPTIONS, "*.py") if checkpoint.trusted else _DESCRIPTIONS
    files.update(path for folder in folders for pattern in patterns for path in folder.glob(pattern))
    return sorted(path for path in files if path.is_file() and not path.name.startswith("."))


def take(checkpoint: Checkpoint) -> Identity:
    stamps = {path: file_stamp(path) for path in model_files(checkpoint)}
    sums = {path: sha256(path) for path in stamps}
    if checkpoint.calibration:
        checkpoint.calibration.check_fits(sums, checkpoint.root)
    return Identity(sums, stamps)


@contextlib.contextmanager
def unchanged(identity: Identity) -> Iterator[None]:
    """Around the loading of a model. Raises FatalError if a file differs from the proven one, or changes meanwhile."""
    before = {path: file_stamp(path) for path in identity.sums}
    for path, stamp in before.items():
        if stamp is None or (stamp != identity.stamps[path] and sha256(path) != identity.sums[path]):
            raise FatalError(f"{path} has changed or gone since the model was proven. {_REMEDY}")
    try:
        yield
    finally:  # Also in place of whatever error a half-written file has caused.
        for path, stamp in before.items():
            if file_stamp(path) != stamp:
                raise FatalError(f"{path} changed while the model was being loaded. Start again once it is written.")


def check_no_new_files(identity: Identity, checkpoint: Checkpoint) -> None:
    """A new file may be read in place of a proven one, as model.safetensors is in place of pytorch_model.bin."""
    if new := set(model_files(checkpoint)) - identity.sums.keys():
        raise FatalError(f"{min(new)} has been added since the model was proven. Remove it, or restart the server.")


def compile_key(identity: Identity, checkpoint: Checkpoint) -> str:
    """Covers what a compiled model depends on. A SetFit head is left out, so training it again needs no compile."""
    own_code = checkpoint.trusted and "auto_map" in checkpoint.config
    paths = [*checkpoint.weights.files, *(sorted(checkpoint.body.glob("*.py")) if own_code else ())]
    if isinstance(checkpoint.tokenizer, Path):
        paths.append(checkpoint.tokenizer / "tokenizer_config.json")
    if checkpoint.adapter:
        paths += [checkpoint.adapter.folder / ADAPTER_CONFIG, *checkpoint.adapter.weights.files]
    sentence = checkpoint.sentence
    longest = sentence and sentence.has_network and sentence.modules[0].config.get("max_seq_length")
    described = repr((checkpoint.task, own_code, checkpoint.config, checkpoint.labels, longest))
    return key(described, [identity.sums.get(path) for path in paths])


def glance(checkpoint: Checkpoint) -> str:
    """From a few bytes of each file. It says where to look for a model's stored answers, and proves nothing."""
    seen = []
    for path in model_files(checkpoint):
        with path.open("rb") as file:
            middle = file.seek(path.stat().st_size // 2)
            seen.append((path.name, middle, file.read(1024).hex()))
    return key(sorted(seen))


def file_stamp(path: Path) -> tuple[int, ...] | None:
    """It changes with any write, and is much quicker to read than the file."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
