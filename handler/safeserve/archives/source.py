"""MODEL on the command line, be it a folder, an archive here or in S3, or a Hub id, as a folder on disk."""

import contextlib
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from safeserve.aws import client
from safeserve.checkpoint import hub
from safeserve.checkpoint.folder import Checkpoint, inspect
from safeserve.core.errors import FatalError
from safeserve.core.files import sha256
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import is_from_the_hub, trusts_code
from safeserve.hosts.jvm import manifest

ARCHIVE_SUFFIX = re.compile(r"\.(mar|zip|tar|tgz|tar\.gz)$")


class Source(NamedTuple):
    checkpoint: Checkpoint
    name: str
    fixed: bool = True  # nobody has a reason to write over its files: they are a temporary copy, or in the Hub's cache


@contextlib.contextmanager
def open_model(model: str, flags: Mapping[str, str] = {}) -> Iterator[Source]:
    path = Path(model).expanduser()
    with contextlib.ExitStack() as stack:
        if model.startswith("s3://"):
            scratch = stack.enter_context(scratch_folder("download"))
            path = _download(client.Location.parse(model), scratch)
        if path.is_dir():
            folder = path
        elif path.is_file():
            folder = stack.enter_context(scratch_folder("model"))
            _unpack(path, folder)
        elif _is_hub_id(model):
            name, _, revision = model.partition("@")
            folder = hub.download(name, trusts_code(os.environ, flags), revision)
        else:
            raise FatalError(
                f"{model} does not exist. MODEL is a folder, a .mar or .tar.gz, an s3:// URL, or a Hub id (owner/name)."
            )
        fixed = not path.is_dir() or is_from_the_hub(folder)
        yield Source(inspect(folder.resolve()), name_of(model), fixed)


def for_other_machines(model: str) -> str:
    """A path has to stay one. On a machine without that folder, runs/router would pass for a Hub id."""
    path = Path(model).expanduser()
    return model if model.startswith("s3://") or (_is_hub_id(model) and not path.exists()) else str(path.resolve())


def name_of(model: str) -> str:
    """What it is called where nobody has named it: after its folder, its archive or its Hub id."""
    if entry := registry_entry(model):
        return manifest.model_name(entry[0])
    path = Path(model.partition("@")[0] if _is_hub_id(model) else model).expanduser()
    return manifest.model_name(path.resolve().name if path.is_dir() else ARCHIVE_SUFFIX.sub("", path.name))


def _download(place: client.Location, folder: Path) -> Path:
    """`safeserve push` leaves the checksum in the object's metadata, and beside it, where a copy keeps it too."""
    if not ARCHIVE_SUFFIX.search(place.key):
        raise FatalError(f"{place.url} is not a .mar or .tar.gz. Give the address that `safeserve push` printed.")
    path = folder / place.key.rpartition("/")[2]
    with client.session(None) as session:
        s3 = session.client("s3")
        if (found := client.unless_absent(s3.head_object, **place.arguments)) is None:
            raise FatalError(f"{place.url} does not exist.")
        expected = found["Metadata"].get("sha256") or checksum_beside(s3, place)
        log.info("fetching %s", place.url)
        s3.download_file(place.bucket, place.key, str(path))
    if not expected:
        log.warning("%s has no checksum to check, since `safeserve push` did not upload it", place.url)
    elif (actual := sha256(path)) != expected:
        raise FatalError(f"{place.url} has the SHA-256 {actual}, and was pushed with {expected}. Push a new version.")
    return path


def checksum_beside(s3: Any, place: client.Location) -> str | None:
    found = client.unless_absent(s3.get_object, Bucket=place.bucket, Key=f"{place.key}.sha256")
    return found and found["Body"].read(64).decode(errors="replace")


def registry_entry(url: str) -> tuple[str, str] | None:
    """The name and the version in an address that `safeserve push` printed."""
    found = re.fullmatch(r"s3://.+/([^/]+)/([^/]+)/(?:model\.tar\.gz|\1-\2\.mar)", url)
    return (found[1], found[2]) if found else None


def _is_hub_id(model: str) -> bool:
    """A mistyped path should not be sent to the Hub."""
    if model == os.environ.get("HF_MODEL_ID") and hub.is_id(model):  # AWS's examples have ids without an owner.
        return True
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", model) and not ARCHIVE_SUFFIX.search(model)
    return bool(shaped) and not Path(model).parent.is_dir()


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if not tarfile.is_tarfile(archive):  # asked first, since a tar that ends with a torch file looks like a zip
        with zipfile.ZipFile(archive) as zipped:
            yield from ((each.filename, zipped.open(each)) for each in zipped.infolist() if not each.is_dir())
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.issym():
                raise FatalError(f"{archive} holds a link, {member.name}. Pack the files themselves, with tar -h.")
            if content := tarred.extractfile(member):
                yield member.name, content
        while tarred.fileobj.read(1 << 20):  # gzip's checksum comes last
            pass


def _unpack(archive: Path, folder: Path) -> None:
    try:
        for name, content in _members(archive):
            target = (folder / name).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise FatalError(f"{archive} holds a path that leads outside it: {name}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)
    except (zipfile.BadZipFile, zlib.error, tarfile.TarError, EOFError, OSError) as error:
        raise FatalError(f"{archive} cannot be unpacked as a .mar or .tar.gz: {error}.") from None
