"""The settings files of TorchServe's Hugging Face example, so that its users change only the handler."""

from pathlib import Path
from typing import Any

from safeserve.checkpoint.archive import MANIFEST
from safeserve.core.errors import FatalError
from safeserve.core.files import read_json

_MODES = ("sequence_classification", "token_classification", "question_answering", "text_generation")


def read_example(folder: Path) -> dict[str, Any]:
    """The handler's keys, and `pt2`. The YAML file outranks the older JSON one."""
    named = read_json(folder / MANIFEST).get("model", {}).get("configFile")
    older = _read(folder / "setup_config.json")
    newer = _read(folder / Path(named or "model-config.yaml").name)
    handler = newer.get("handler")
    return older | (handler if isinstance(handler, dict) else {}) | {"pt2": newer.get("pt2")}


def as_settings(example: dict[str, Any]) -> dict[str, Any]:
    values = {"compile": _compile_mode(example["pt2"])}
    if example.get("mode") in _MODES:
        values["profile"] = "torchserve"
    if example.get("mode") == "text_generation":
        values |= {"max_new_tokens": example.get("max_length"), "model_parallel": example.get("model_parallel")}
    return values


def _compile_mode(pt2: Any) -> str | None:
    """It has had three forms: a backend's name, torch.compile's arguments, and those under `compile`."""
    if not isinstance(pt2, dict):
        return pt2 if isinstance(pt2, str) else None
    arguments = pt2.get("compile", pt2)
    if not isinstance(arguments, dict) or not {"enable", "backend", "mode"} & set(arguments):
        return None
    if str(arguments.get("enable", True)).lower() == "false":
        return "off"
    backend = arguments.get("backend") or "inductor"
    return (arguments.get("mode") or "default") if backend == "inductor" else backend


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    if values := read_json(path):
        return values
    import yaml  # transformers depends on it

    try:
        parsed = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FatalError(f"{path} cannot be read: {error}.") from None
    if not isinstance(parsed, dict):
        raise FatalError(f"{path} must hold keys and their values.")
    return parsed
