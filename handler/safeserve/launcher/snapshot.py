"""A private copy of a model's folder, so that its owner may write over the original while the server runs."""

import shutil
from collections.abc import Collection
from pathlib import Path

from safeserve.checkpoint import calibration
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.identity import model_files
from safeserve.core import settings
from safeserve.core.log import log

_LARGEST = 2 * 2**30  # Copying more would hold up the start, and TMPDIR may be memory.
_SHARE_OF_THE_DISK = 0.25


def place(model: Checkpoint, root: Path, code: Path, copy: bool) -> None:
    """Puts the model at `root` and its code folder at `code`: as copies where that can be done, or as links."""
    files = [*model_files(model), *model.root.glob(settings.FILE_NAME), *model.root.glob(calibration.FILE_NAME)]
    # A hook may read any file beside it. The rest of the folder is ours, and bound to the weights by their digest.
    hooks = [
        each
        for each in model.code.glob("*")
        if each.exists() and not each.name.startswith(("safeserve", "__pycache__"))
    ]
    sized = [*files, *(path for each in hooks for path in (each, *each.rglob("*")) if path.is_file())]
    if copy and (reason := _why_not_copied(model, sized, root.parent)):
        log.info("the model is read in place, because %s. If its files change, it cannot survive a lost engine", reason)
        copy = False
    _mirror(model.root, root, [*files, *hooks] if copy else [])
    if model.code.is_dir():
        _mirror(model.code, code, hooks if copy else [])


def _why_not_copied(model: Checkpoint, files: list[Path], target: Path) -> str | None:
    size = sum(path.stat().st_size for path in files)
    if model.adapter:
        return "an adapter finds its base by a path"
    if size > _LARGEST:
        return "it is too large to copy"
    if size > _SHARE_OF_THE_DISK * shutil.disk_usage(target).free:
        return "TMPDIR has too little room for a copy"
    return None


def _mirror(source: Path, target: Path, files: Collection[Path]) -> None:
    """Copies these files. Whatever else is there, such as a training run's checkpoints, becomes a link."""
    if source in files and source.is_dir():
        shutil.copytree(source, target, ignore_dangling_symlinks=True)
    elif source in files:
        shutil.copyfile(source, target)
    elif any(source in path.parents for path in files):
        target.mkdir()
        for entry in source.iterdir():
            _mirror(entry, target / entry.name, files)
    else:
        target.symlink_to(source)
