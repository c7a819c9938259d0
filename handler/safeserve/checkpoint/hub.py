"""Fetches a model from the Hugging Face Hub: its weights and settings, and its code only when that is asked for."""

import contextlib
import os
import re
from pathlib import Path

from safeserve.cache import prebuilt
from safeserve.checkpoint.weights import ADAPTER_STEMS, find_files
from safeserve.core.errors import FatalError
from safeserve.core.log import log

_SMALL_FILES = [
    *("*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.tiktoken", "*.tokenizer", "*.jinja"),
    *("model_head.pkl", "model_head.safetensors"),
]
_WEIGHTS = ["*.safetensors"]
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
    log.info("fetching %s from the Hugging Face Hub", model)
    revision = os.environ.get("HF_MODEL_REVISION") if model == os.environ.get("HF_MODEL_ID") else revision
    try:
        return _fetch(model, revision or None, [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES)
    except Exception as error:  # The client's errors differ from version to version.
        raise FatalError(f"{model} is not a folder here, and the Hub did not give it: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    kind = type(error).__name__
    return _REASONS.get(kind) or (str(error).strip().splitlines() or [kind])[0]


def _fetch(model: str, revision: str | None, small: list[str]) -> Path:
    """File by file, as transformers does. Online, snapshot_download needs a route, /tree, that some mirrors lack."""
    from huggingface_hub import hf_hub_download, model_info, snapshot_download
    from huggingface_hub.utils import RevisionNotFoundError, filter_repo_objects

    token = os.environ.get("HF_API_TOKEN") or None
    try:
        info = model_info(model, revision=revision, token=token)
    except RevisionNotFoundError:
        raise
    except Exception as error:
        # Without the patterns, the client may call the snapshot incomplete for files that we never fetch.
        wanted = {"allow_patterns": [*small, *_WEIGHTS], "ignore_patterns": _LEFT_OUT}
        with contextlib.suppress(OSError):
            cached = snapshot_download(model, revision=revision, local_files_only=True, **wanted)
            log.info("%s comes from the cache, because the Hub did not give it: %s", model, _reason(error))
            return Path(cached)
        raise
    names = [each.rfilename for each in info.siblings or []]

    def fetch(patterns: list[str]) -> dict[str, str]:
        chosen = filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=_LEFT_OUT)
        # By commit, since a branch may move between two files.
        return {name: hf_hub_download(model, name, revision=info.sha, token=token) for name in chosen}

    # The weights come last, so that a download that was cut short cannot pass for a whole model.
    if not (paths := fetch(small)):
        raise FileNotFoundError("it has no config.json, or any other file of a model")
    first = next(iter(paths))
    folder = Path(paths[first].removesuffix(first))
    fetch(_WEIGHTS)
    if not _has_weights(folder):
        fetch(_PICKLES)
    elif lacking := _modules_without_weights(folder):
        fetch([f"{name}/*.bin" for name in lacking])
    if revision != folder.name:
        _record_commit(folder, revision or "main")
    return folder


def _record_commit(snapshot: Path, branch: str) -> None:
    """The client's cache keeps refs/BRANCH beside snapshots/COMMIT. A start without a network reads it."""
    ref = snapshot.parents[1] / "refs" / branch
    if not ref.exists() or ref.read_text() != snapshot.name:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(snapshot.name)


def _has_weights(folder: Path) -> bool:
    """An index may be here while the shards that it lists are not."""
    files = find_files(folder) or find_files(folder, ADAPTER_STEMS)
    return bool(files) and all(map(Path.exists, files))


def _modules_without_weights(folder: Path) -> list[str]:
    modules = (each for each in folder.glob("*[0-9]_*") if not each.name.endswith(("Pooling", "Normalize")))
    return [each.name for each in modules if each.is_dir() and not _has_weights(each)]


def cached_or_fetched(model: str, revision: str | None) -> Path:
    """Every engine asks for an adapter's base, and only the first should wait for the network."""
    from huggingface_hub import try_to_load_from_cache

    if isinstance(config := try_to_load_from_cache(model, "config.json", revision=revision), str):
        with contextlib.suppress(FatalError):
            if _has_weights(Path(config).parent):
                return Path(config).parent
    return download(model, revision=revision)
