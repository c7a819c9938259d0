"""MODEL on the command line, be it a folder, an archive or a Hub id, as a folder on disk."""

import contextlib
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from safeserve.checkpoint import hub
from safeserve.checkpoint.folder import Checkpoint, inspect
from safeserve.core.errors import StartError
from safeserve.core.settings import trusts_code
from safeserve.hosts import manifest

_ARCHIVE_SUFFIX = re.compile(r"\.(mar|zip|tar|tgz|tar\.gz)$")


class Source(NamedTuple):
    checkpoint: Checkpoint
    name: str


@contextlib.contextmanager
def open_model(model: str, flags: Mapping[str, str] = {}) -> Iterator[Source]:
    path = Path(model).expanduser()
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            folder, name = path.resolve(), path.resolve().name
        elif path.is_file():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="safeserve-model-")))
            name = _ARCHIVE_SUFFIX.sub("", path.name)
            _unpack(path, folder)
        elif _is_hub_id(model):
            folder, name = hub.download(model, trusts_code(os.environ, flags)), model.rpartition("/")[2]
        else:
            raise StartError(
                f"{model} does not exist. MODEL is a folder, a .mar or .tar.gz, or a Hub id like owner/name."
            )
        yield Source(inspect(folder.resolve()), manifest.model_name(name))


def _is_hub_id(model: str) -> bool:
    """A mistyped path should not be sent to the Hub."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not _ARCHIVE_SUFFIX.search(model)
    return bool(shaped) and not Path(model).parent.is_dir()


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if not tarfile.is_tarfile(archive):  # asked first, since a tar that ends with a torch file looks like a zip
        with zipfile.ZipFile(archive) as zipped:
            yield from ((each.filename, zipped.open(each)) for each in zipped.infolist() if not each.is_dir())
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.issym():
                raise StartError(f"{archive} holds a link, {member.name}. Pack the files themselves, with tar -h.")
            if content := tarred.extractfile(member):
                yield member.name, content
        while tarred.fileobj.read(1 << 20):  # gzip's checksum comes last
            pass


def _unpack(archive: Path, folder: Path) -> None:
    try:
        for name, content in _members(archive):
            target = (folder / name).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise StartError(f"{archive} holds a path that leads outside it: {name}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)
    except (zipfile.BadZipFile, zlib.error, tarfile.TarError, EOFError, OSError) as error:
        raise StartError(f"{archive} cannot be unpacked as a .mar or .tar.gz: {error}.") from None
