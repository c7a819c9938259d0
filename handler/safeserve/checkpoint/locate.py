"""Finds the one model in a folder, however deep an archive or a training run has put it."""

import contextlib
from pathlib import Path

from safeserve.core.errors import FatalError

ADAPTER_CONFIG = "adapter_config.json"
_NOT_MODELS = ("code", "safeserve", "onnx", "openvino", "coreml", "__MACOSX", "__pycache__")
_DEEPEST, _MOST_FOLDERS = 5, 500


def find_root(folder: Path) -> Path:
    if not folder.is_dir():
        raise FatalError(f"{folder} is not a folder.")
    if _holds_model(folder):
        return folder
    found = nested_models(folder)
    # Beside weights, a folder below is an earlier checkpoint or a module, and not what was meant.
    if any(folder.glob("model*.safetensors")) and not any((each / ADAPTER_CONFIG).exists() for each in found):
        raise FatalError(f"{folder} has weights, but it has no config.json. Copy the whole folder that was saved.")
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:10])
        raise FatalError(f"{folder} holds several models: {names}. Name one of them.")
    if any(folder.glob("adapter_model.*")):
        raise FatalError(f"{folder} has an adapter's weights, but no {ADAPTER_CONFIG}. Copy the whole folder.")
    traced = " TorchScript files cannot be served." if any(folder.glob("*.pt")) else ""
    raise FatalError(f"{folder} has no config.json.{traced} Name the folder that save_pretrained wrote.")


def has_model(folder: Path) -> bool:
    return folder.is_dir() and (_holds_model(folder) or bool(nested_models(folder)))


def nested_models(folder: Path) -> list[Path]:
    """Those at the first depth that has any."""
    level = [folder]
    for _ in range(_DEEPEST):
        level = [child for parent in level[:_MOST_FOLDERS] for child in _children(parent)]
        if found := list(filter(_holds_model, level)):
            return found
    return []


def _children(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        names = (path for path in sorted(folder.iterdir()) if path.name not in _NOT_MODELS)
        return [path for path in names if not path.name.startswith(".") and path.is_dir()]
    return []


def _holds_model(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any((folder / name).is_file() for name in ("config.json", "modules.json", ADAPTER_CONFIG))
    return False
