"""Fetches a model from the Hugging Face Hub: its weights and settings, and none of its code."""

import os
from pathlib import Path

from safeserve.core.errors import StartError
from safeserve.core.log import log

_FILES = ["*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.jinja", "*.safetensors", "model_head.pkl"]
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*", "checkpoint-*"]


def download(model: str) -> Path:
    """The SageMaker toolkit's variables for the token and the revision are honoured."""
    from huggingface_hub import snapshot_download

    log.info("fetching %s from the Hugging Face Hub", model)
    revision = os.environ.get("HF_MODEL_REVISION") if model == os.environ.get("HF_MODEL_ID") else None
    options = {
        "ignore_patterns": _EXPORTS,
        "revision": revision or None,
        "token": os.environ.get("HF_API_TOKEN") or None,
    }
    try:
        folder = Path(snapshot_download(model, allow_patterns=_FILES, **options))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(model, allow_patterns=["*pytorch_model*.bin"], **options)
    except Exception as error:  # The client's errors differ from version to version.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise StartError(f"{model} is not a folder here, and the Hub did not give it: {reason}") from None
    return folder
