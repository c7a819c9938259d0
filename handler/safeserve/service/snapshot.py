"""A private copy of a model's folder, so that its owner may write over the original while the server runs."""

import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path

from safeserve.checkpoint import contents
from safeserve.checkpoint.adapter import COPIED_BASE
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.identity import model_files
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import is_from_the_hub

_LARGEST = 2 * 2**30  # Copying more would hold up the start, and TMPDIR may be memory.
_SHARE_OF_THE_DISK = 0.25
_SPARE_BYTES = 64 * 2**20


def private_copy(model: Checkpoint, stack: contextlib.ExitStack, insist: bool = False) -> tuple[Path, Path]:
    """Its root and its code folder, which last as long as the stack."""
    home = stack.enter_context(scratch_folder("model"))
    place(model, home / "model", home / "code", copy=True, insist=insist)
    return home / "model", home / "code"


def place(model: Checkpoint, root: Path, code: Path, copy: bool, insist: bool = False) -> None:
    """Puts the model at `root` and its code folder at `code`: as copies where that can be done, or as links.

    With `insist`, a model of any size is copied, or refused if there is no room.
    """
    proven = model_files(model)
    files = {path for path in (*proven, *contents.needed_files(model)) if path.is_relative_to(model.root)}
    # An adapter's base and its run's tokenizer. Nobody writes over those in the Hub's cache.
    elsewhere = [path for path in proven if path not in files and not is_from_the_hub(path.parent)]
    # A hook may read any file beside it. The rest of the folder is ours, and bound to the weights by their digest.
    hooks = {
        each
        for each in model.code.glob("*")
        if each.exists() and not each.name.startswith(("safeserve", "__pycache__"))
    }
    sized = [*files, *elsewhere, *(path for each in hooks for path in (each, *each.rglob("*")) if path.is_file())]
    size, free = sum(path.stat().st_size for path in sized), shutil.disk_usage(root.parent).free
    if copy and insist and size + _SPARE_BYTES > free:
        raise FatalError(
            f"A copy of {model.root} needs {size / 1e6:,.0f} MB, and TMPDIR has {free / 1e6:,.0f} MB free. Without "
            "one, new files would destroy this version. Point TMPDIR at a larger disk."
        )
    if copy and not insist and (reason := _why_not_copied(size, free)):
        log.info("the model is read in place, because %s. If its files change, it cannot survive a lost engine", reason)
        copy = False
    _mirror(model.root, root, files | hooks if copy else ())
    if model.code.is_dir():
        _mirror(model.code, code, hooks if copy else ())
    if copy and model.adapter:
        _place_base(model, root / model.adapter.folder.relative_to(model.root), elsewhere)


def _why_not_copied(size: int, free: int) -> str | None:
    if size > _LARGEST:
        return "it is too large to copy"
    return "TMPDIR has too little room for a copy" if size > _SHARE_OF_THE_DISK * free else None


def _place_base(model: Checkpoint, adapter: Path, elsewhere: list[Path]) -> None:
    """An adapter finds its base and its run's tokenizer by paths, which would lead nowhere from the copy."""
    assert model.adapter
    if model.body != model.adapter.folder:
        own = [
            path for path in model_files(model) if path.is_relative_to(model.body) and not is_from_the_hub(path.parent)
        ]
        _mirror(model.body, adapter / COPIED_BASE, own)
    if isinstance(model.tokenizer, Path) and model.tokenizer != model.body:
        for path in elsewhere:
            if path.parent == model.tokenizer and path.name in contents.TOKENIZER_NAMES:
                (adapter / path.name).unlink(missing_ok=True)
                shutil.copyfile(path, adapter / path.name)


def _mirror(source: Path, target: Path, files: Collection[Path]) -> None:
    """Copies these files. Whatever else is there, such as a training run's checkpoints, becomes a link."""
    if source in files and source.is_dir():
        shutil.copytree(source, target, ignore_dangling_symlinks=True)
    elif source in files:
        shutil.copyfile(source, target)
    elif any(source in path.parents for path in files):
        target.mkdir()
        for entry in source.iterdir():
            if entry.name != COPIED_BASE:
                _mirror(entry, target / entry.name, files)
    else:
        target.symlink_to(source)
