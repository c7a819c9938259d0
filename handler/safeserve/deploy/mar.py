"""Writes a .mar that carries the model, its settings and our code."""

import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import settings
from safeserve.core.errors import StartError
from safeserve.hosts import manifest

# What a training run leaves beside a model, and what an earlier packaging did.
_LEFT_OUT = (
    *(".*", "__pycache__", "checkpoint-*", "runs", "onnx", "openvino", "optimizer.pt", "scheduler.pt", "rng_state*"),
    *("training_args.bin", "tf_model.h5", "flax_model.msgpack", "rust_model.ot", "*.mar", "*.tar.gz"),
)
_COMMAND_LINE_ONLY = ("cli", "deploy", "__main__.py")


def write_mar(checkpoint: Checkpoint, output: Path, name: str, version: str, chosen: dict[str, Any]) -> None:
    """The same inputs give the same bytes. `chosen` holds the settings to store."""
    folder = checkpoint.root
    # Continuous batching is wedged by one of TorchServe's management calls, so only a model that needs it gets it.
    generated = manifest.host_files(name, version, settings.Settings(**chosen), continuous=checkpoint.generates)
    generated[f"{manifest.MODEL_FOLDER}/{settings.FILE_NAME}"] = settings.to_file(chosen)
    copied = {f"{manifest.MODEL_FOLDER}/{path.relative_to(folder)}": path for path in _model_files(folder)}
    for path in sorted(manifest.PACKAGE.rglob("*.py")):
        if (relative := path.relative_to(manifest.PACKAGE)).parts[0] not in _COMMAND_LINE_ONLY:
            copied[f"safeserve/{relative}"] = path
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Stored, not deflated: weights hardly compress, and every start would pay to inflate them.
        with zipfile.ZipFile(draft, "w") as archive:
            for entry, text in generated.items():
                archive.writestr(_entry(entry, 0), text)
            for entry, path in copied.items():
                if entry not in generated:
                    with path.open("rb") as source, archive.open(_entry(entry, path.stat().st_size), "w") as target:
                        shutil.copyfileobj(source, target, 1 << 20)
        draft.replace(output)
    except OSError as error:
        raise StartError(f"{output} cannot be written: {error}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def _entry(name: str, size: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.file_size, entry.external_attr = size, 0o644 << 16
    return entry


def _model_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if any(map(path.match, _LEFT_OUT)) or (
            path.name == "pytorch_model.bin" and (folder / "model.safetensors").exists()
        ):
            continue
        yield from _model_files(path) if path.is_dir() else [path]
