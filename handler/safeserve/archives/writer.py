"""Writes a .mar or a model.tar.gz that carries the model, its settings and our code. Equal inputs give equal bytes."""

import contextlib
import dataclasses
import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from safeserve.checkpoint import archive, calibration, contents, identity
from safeserve.checkpoint.folder import LINEAR_HEAD, SETFIT_HEAD, Checkpoint
from safeserve.core import modes, settings
from safeserve.core.errors import FatalError
from safeserve.core.files import sha256
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.hosts.jvm import manifest
from safeserve.service import hooks
from safeserve.wire.params import defaults

MAR, TAR = ".mar", ".tar.gz"
_ENTRY = (
    '"""Written by `safeserve package`. Your own input_fn and output_fn go in hooks.py, beside this file."""\n\n'
    "from safeserve.hosts.toolkit import model_fn, transform_fn\n"
)

Entries = dict[str, Path | str]  # by name in the archive: a file, or the text itself


def write_archive(
    checkpoint: Checkpoint,
    output: Path,
    name: str,
    version: str | None,
    chosen: dict[str, Any],
    prepared: Path | None = None,
) -> None:
    """`chosen` holds the settings to store, and each folder in `prepared` goes into code/, replacing any other."""
    checkpoint, chosen = checkpoint.under(settings.Settings(**chosen)), dict(chosen)
    defaults.check_model(checkpoint, settings.Settings(**chosen))
    if chosen.pop("trust_remote_code", False) or any(map(modes.is_import_path, chosen.get("compile", ()))):
        log.warning("an archive cannot vouch for its own code: set SAFESERVE_TRUST_REMOTE_CODE on the server")
    if handover := checkpoint.handover:
        log.warning("the server will need %s, because %s", handover.package, handover.reason)
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    with scratch_folder("export") as scratch:
        model = _model_entries(checkpoint, chosen, scratch) | {settings.FILE_NAME: settings.to_file(chosen)}
        for folder in prepared.iterdir() if prepared else ():
            place = Path("code", folder.name)
            model = {name: content for name, content in model.items() if not Path(name).is_relative_to(place)}
            model |= {str(place / path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        model = dict(sorted(model.items()))
        if output.name.endswith(MAR):
            # One of TorchServe's management calls wedges continuous batching, so only a model that needs it gets it.
            stored = settings.Settings(**chosen)
            entries: Entries = {**manifest.host_files(name, version or "1.0", stored, checkpoint.generates)}
            entries |= _under(manifest.MODEL_FOLDER, model) | _own_code()
        else:
            stamp = archive.mark() | ({"model": {"modelVersion": version}} if version else {})
            # The settings come early, so that an update of an endpoint need not download the weights to read them.
            entries = {archive.STAMP: json.dumps(stamp) + "\n", settings.FILE_NAME: model[settings.FILE_NAME], **model}
            entries |= _under("code", _own_code() | {hooks.TOOLKIT_FILE_NAME: _ENTRY})
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            (_write_zip if output.name.endswith(MAR) else _write_tar)(draft, entries)
            draft.replace(output)
        except OSError as error:
            raise FatalError(f"{output} cannot be written: {error}.") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _under(folder: str, entries: Entries) -> Entries:
    return {f"{folder}/{name}": content for name, content in entries.items()}


def _own_code() -> Entries:
    return {f"safeserve/{path.relative_to(archive.PACKAGE)}": path for path in archive.serving_code()}


def _model_entries(checkpoint: Checkpoint, chosen: dict[str, Any], scratch: Path) -> Entries:
    root, code = checkpoint.root, checkpoint.code
    own, in_code = _wanted(checkpoint, chosen)
    entries: Entries = {str(path.relative_to(root)): path for path in own}
    entries |= {str(path.relative_to(code.parent)): path for path in in_code}
    entries.pop(f"code/{hooks.TOOLKIT_FILE_NAME}", None)
    if theirs := hooks.find_hooks(code):
        log.info("the input_fn and output_fn of %s are kept, in code/%s", theirs, hooks.FILE_NAME)
        entries[f"code/{hooks.FILE_NAME}"] = theirs
    if checkpoint.adapter:  # Merged, the archive needs neither the base nor peft.
        log.info("merging the adapter into %s", checkpoint.body)
        stale = {*checkpoint.adapter.weights.files, *checkpoint.weights.files}
        names = ("adapter_config.json", "adapter_model.*", "*.index.json")
        entries = {
            name: path for name, path in entries.items() if path not in stale and not any(map(Path(name).match, names))
        }
    if (checkpoint.head and SETFIT_HEAD in entries) or checkpoint.adapter:
        command = [sys.executable, "-m", "safeserve.archives.export", str(root), str(scratch)]
        command += [checkpoint.task, str(checkpoint.trusted)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise FatalError((done.stderr.strip().splitlines() or [f"{root} crashed on loading."])[-1])
        entries |= {str(path.relative_to(scratch)): path for path in scratch.rglob("*") if path.is_file()}
    if SETFIT_HEAD in entries and (scratch / LINEAR_HEAD).exists():
        del entries[SETFIT_HEAD]
    elif checkpoint.head and SETFIT_HEAD in entries:
        log.warning("the head is not linear, so it stays a pickle: serve it with the scikit-learn that trained it")
    if checkpoint.calibration:  # Packing may have put the same numbers into other files.
        packed = {path for path in entries.values() if isinstance(path, Path)}
        sums = {path: digest for path, digest in identity.take(checkpoint).sums.items() if path in packed}
        sums |= {path: sha256(path) for path in packed if path.is_relative_to(scratch)}
        rebound = dataclasses.replace(checkpoint.calibration, weights=calibration.weights_digest(sums))
        entries[calibration.FILE_NAME] = rebound.as_text()
    return entries


def _wanted(checkpoint: Checkpoint, chosen: dict[str, Any]) -> tuple[set[Path], set[Path]]:
    """The model's files, and those of its code folder."""
    backends = [mode.partition(":")[0] for mode in chosen.get("compile", ()) if modes.is_import_path(mode)]
    own = contents.needed_files(checkpoint) | contents.with_their_imports(checkpoint.root, backends)
    ours = checkpoint.code / "safeserve"
    return own, {path for path in contents.code_files(checkpoint.code) if not path.is_relative_to(ours)}


def left_out(checkpoint: Checkpoint, chosen: dict[str, Any]) -> list[str]:
    """What of the user's an archive does not get. A folder stands for all that is in it."""
    root, code = checkpoint.root, checkpoint.code
    kept = set.union(*_wanted(checkpoint.under(settings.Settings(**chosen)), chosen))
    kept |= {root / archive.STAMP, root / "MAR-INF", code / "safeserve"}  # An earlier packaging wrote these.
    entered = {parent for path in kept for parent in path.parents} - kept

    def below(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.is_dir() and path in entered:
                yield from below(path)
            elif path not in kept and path.name != "__pycache__":
                yield path

    found = [*below(root), *(below(code) if code.is_dir() and code.parent != root else ())]
    return [os.path.relpath(path, root) + "/" * path.is_dir() for path in found]


def _opened(content: Path | str) -> tuple[IO[bytes], int]:
    if isinstance(content, str):
        return io.BytesIO(content.encode()), len(content.encode())
    return content.open("rb"), content.stat().st_size


def _write_zip(path: Path, entries: Entries) -> None:
    """Stored, not deflated: weights hardly compress, and every start would pay to inflate them."""
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in entries.items():
            entry = zipfile.ZipInfo(name)
            source, entry.file_size = _opened(content)
            entry.external_attr = 0o644 << 16
            with source, zipped.open(entry, "w") as target:
                shutil.copyfileobj(source, target, 1 << 20)


def _write_tar(path: Path, entries: Entries) -> None:
    with (
        path.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tarred,
    ):
        # Without these, the folders' modes would depend on whoever unpacks it.
        for folder in sorted({parent for name in entries for parent in Path(name).parents[:-1]}):
            entry = tarfile.TarInfo(str(folder))
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tarred.addfile(entry)
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            source, entry.size = _opened(content)
            with source:
                tarred.addfile(entry, source)
