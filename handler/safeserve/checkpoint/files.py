"""Reads a folder's JSON, and the names and shapes in its weight files, without loading a tensor or running a pickle."""

import json
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

from safeserve.core.errors import FatalError

AGAIN = "Copy or save the model again."
Shapes = dict[str, tuple[int, ...]]


def check_present(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except FileNotFoundError:
        link = " It is a link to nothing; copy with cp -L." if path.is_symlink() else ""
        raise FatalError(f"{path} is missing.{link} Copy the whole folder that save_pretrained wrote.") from None
    except OSError as error:
        raise FatalError(f"{path} cannot be read: {error.strerror}. {AGAIN}") from None
    if start.startswith(b"version https://git-lfs"):
        raise FatalError(f"{path} is a git-lfs pointer, not the file. Run: git lfs pull")
    if not start:
        raise FatalError(f"{path} is truncated: it is empty. {AGAIN}")


def read_config(path: Path, default: Any = None, kind: type = dict) -> Any:
    if default is not None and not path.exists():
        return default
    check_present(path)
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FatalError(f"{path} cannot be read as JSON: {error}. {AGAIN}") from None
    if not isinstance(value, kind):
        raise FatalError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}. {AGAIN}")
    return value


def read_shapes(path: Path) -> Shapes:
    check_present(path)
    try:
        return _of_safetensors(path) if path.suffix == ".safetensors" else _of_torch(path)
    except FatalError:
        raise
    except Exception:  # A damaged pickle can raise anything.
        raise FatalError(f"{path} is truncated or damaged: it holds no readable weights. {AGAIN}") from None


def _of_safetensors(path: Path) -> Shapes:
    size, tensors = path.stat().st_size, {}
    with path.open("rb") as file:
        start = file.read(9).ljust(9, b"{")
        if start[8:] != b"{":
            raise FatalError(f"{path} is not a safetensors file. {AGAIN}")
        if (expected := 8 + struct.unpack_from("<Q", start)[0]) <= size:
            tensors = json.loads(b"{" + file.read(expected - 9))
            tensors.pop("__metadata__", None)
            expected += max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    if size < expected:
        raise FatalError(f"{path} is truncated: it has {size:,} of {expected:,} bytes. {AGAIN}")
    return {name: tuple(entry["shape"]) for name, entry in tensors.items()}


class _Anything(dict[str, Any]):
    """Stands for every class and function that a pickle names. A tensor's shape is the third argument of its maker."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 1 and isinstance(arguments[0], list):  # Python 2's OrderedDict
            self.update(arguments[0])
        self.shape = arguments[2] if len(arguments) > 2 and isinstance(arguments[2], tuple) else None
        if arguments and isinstance(arguments[0], _Anything):  # a Parameter
            self.shape = arguments[0].shape

    def __setstate__(self, _: Any) -> None:
        pass


class _Outline(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, _: Any) -> None:
        return None


def _outline(file: IO[bytes]) -> Any:
    return _Outline(file, encoding="latin1").load()


def _of_torch(path: Path) -> Shapes:
    if tarfile.is_tarfile(path):  # torch's first format, in which versions before 2.6 cannot keep code from running
        raise FatalError(f"{path} is a tar archive, and not weights as transformers saves them. {AGAIN}")
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        if zipped:
            with zipfile.ZipFile(file) as archive:
                saved = _outline(archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))))
        else:  # Before torch 1.6: a magic number, a version and the platform come first.
            saved = [_outline(file) for _ in range(4)][-1]
    shapes = {name: each.shape for name, each in saved.items() if getattr(each, "shape", None) is not None}
    if not shapes:
        raise FatalError(f"{path} holds no weights by name, but some other object. Save with model.save_pretrained.")
    return shapes
