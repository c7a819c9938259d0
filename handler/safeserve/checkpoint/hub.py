"""Fetches a model from the Hugging Face Hub: its weights and settings, and its code only when that is asked for."""

import contextlib
import os
import re
from pathlib import Path

from safeserve.cache import prebuilt
from safeserve.checkpoint.weights import find_files
from safeserve.core.errors import FatalError
from safeserve.core.log import log

_FILES = [
    *("*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.tiktoken", "*.tokenizer", "*.jinja"),
    *("*.safetensors", "model_head.pkl"),
]
_PICKLES = ["*pytorch_model*.bin", "adapter_model.bin"]
_LEFT_OUT = [
    *("onnx/*", "openvino/*", "coreml/*", "checkpoint-*", "last-checkpoint/*", "original/*", "consolidated*"),
    *("*.fp16.*", "*/*.py", f"*{prebuilt.FOLDER}*"),
]
# By the client's errors, which give the cause only on a later line of its message.
_REASONS = {
    "GatedRepoError": "it is gated. Accept its terms on the Hub, and set HF_TOKEN to your token",
    "RevisionNotFoundError": "it has no such revision",
    "RepositoryNotFoundError": "no model has that name, or it is private and needs HF_TOKEN",
}


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def download(model: str, with_code: bool = False, revision: str | None = None) -> Path:
    """The SageMaker toolkit's variables for the token and the revision are honoured."""
    from huggingface_hub import snapshot_download

    log.info("fetching %s from the Hugging Face Hub", model)
    revision = os.environ.get("HF_MODEL_REVISION") if model == os.environ.get("HF_MODEL_ID") else revision
    options = {
        "ignore_patterns": _LEFT_OUT,
        "revision": revision or None,
        "token": os.environ.get("HF_API_TOKEN") or None,
    }
    try:
        wanted = [*_FILES, "*.py"] if with_code else _FILES
        folder = Path(snapshot_download(model, allow_patterns=wanted, **options))
        options["revision"] = folder.name  # the commit, since a branch may move between two calls
        if not any(folder.glob("*.safetensors")):
            snapshot_download(model, allow_patterns=_PICKLES, **options)
        elif lacking := _modules_without_weights(folder):
            snapshot_download(model, allow_patterns=[f"{name}/*.bin" for name in lacking], **options)
    except Exception as error:  # The client's errors differ from version to version.
        kind = type(error).__name__
        reason = _REASONS.get(kind) or (str(error).strip().splitlines() or [kind])[0]
        raise FatalError(f"{model} is not a folder here, and the Hub did not give it: {reason}") from None
    return folder


def _modules_without_weights(folder: Path) -> list[str]:
    modules = (each for each in folder.glob("*[0-9]_*") if not each.name.endswith(("Pooling", "Normalize")))
    return [each.name for each in modules if each.is_dir() and not find_files(each)]


def cached_or_fetched(model: str, revision: str | None) -> Path:
    """Every engine asks for an adapter's base, and only the first should wait for the network."""
    from huggingface_hub import try_to_load_from_cache

    if isinstance(config := try_to_load_from_cache(model, "config.json", revision=revision), str):
        with contextlib.suppress(FatalError):
            if (files := find_files(Path(config).parent)) and all(map(Path.exists, files)):
                return Path(config).parent
    return download(model, revision=revision)
