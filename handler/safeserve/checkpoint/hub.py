"""Fetches a model from the Hugging Face Hub: its weights and settings, and its code only when that is asked for.

The Hub's cache is shared with programs that fetch only the files that they need. Half a model can pass for another
model, so a snapshot is used only if it has every file that a list of the repository shows to be needed.
"""

import contextlib
import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

from safeserve.cache import prebuilt
from safeserve.core.errors import FatalError
from safeserve.core.files import read_json, write_json
from safeserve.core.log import log

_FILES = [
    *("*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.tiktoken", "*.tokenizer", "*.jinja"),
    "model_head.pkl",
]
_PICKLES = ["*pytorch_model*.bin", "adapter_model.bin"]
_LEFT_OUT = [
    *("onnx/*", "openvino/*", "coreml/*", "checkpoint-*", "last-checkpoint/*", "original/*", "consolidated*"),
    *("*.fp16.*", "*/*.py", f"*{prebuilt.FOLDER}*"),
]
_WEIGHTS = re.compile(r"(adapter_)?model(-.+)?\.safetensors")
# By the client's errors, which give the cause only on a later line of its message.
_REASONS = {
    "GatedRepoError": "it is gated. Accept its terms on the Hub, and set HF_TOKEN to your token",
    "RevisionNotFoundError": "it has no such revision",
    "RepositoryNotFoundError": "no model has that name, or it is private and needs HF_TOKEN",
}
_PATIENCE, _PATIENCE_WITH_A_COPY = 30.0, 10.0  # seconds for the Hub to list a model's files
_LISTING_VERSION = 1


class _Listing(NamedTuple):
    commit: str
    files: list[str]  # all that the repository has


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def download(model: str, with_code: bool = False, revision: str | None = None) -> Path:
    """The SageMaker toolkit's variables for the token and the revision are honoured."""
    if model == os.environ.get("HF_MODEL_ID"):
        revision = revision or os.environ.get("HF_MODEL_REVISION")
    revision = revision or "main"
    cached = _whole_copy(model, revision, with_code)
    try:
        return _fetch(model, revision, with_code, _PATIENCE_WITH_A_COPY if cached else _PATIENCE)
    except Exception as error:  # The client's errors differ from version to version.
        kind = type(error).__name__
        reason = _REASONS.get(kind) or (str(error).strip().splitlines() or [kind])[0].rstrip(".")
        if cached and kind != "RevisionNotFoundError":
            log.info("%s comes from the cache, because the Hub did not give it: %s", model, reason)
            return cached
        raise FatalError(
            f"{model} is not a folder here, and the Hub did not give it: {reason}.{_about_any_copy(model, revision)}"
        ) from None


def cached_or_fetched(model: str, revision: str | None) -> Path:
    """Every engine asks for an adapter's base, and only the first should wait for the network."""
    return _whole_copy(model, revision or "main", with_code=False) or download(model, revision=revision)


def _fetch(model: str, revision: str, with_code: bool, seconds: float) -> Path:
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    token = os.environ.get("HF_API_TOKEN") or None
    info = model_info(model, revision=revision, token=token, timeout=seconds)
    listing = _Listing(info.sha, [each.rfilename for each in info.siblings or []])
    if not _needed(listing.files, with_code):
        raise FileNotFoundError("it has no config.json, or any other file of a model")
    if missing := _missing(model, listing, with_code):
        log.info("fetching %s from the Hugging Face Hub", model)
        with contextlib.suppress(Exception):  # It needs a route, /tree, that some mirrors lack.
            snapshot_download(model, revision=revision, token=token, allow_patterns=list(map(glob.escape, missing)))
    for name in _missing(model, listing, with_code):  # By commit, since a branch may move between two files.
        hf_hub_download(model, name, revision=listing.commit, token=token)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        _listing_path(model, revision).parent.mkdir(exist_ok=True)
        for name in {revision, listing.commit}:
            write_json(_listing_path(model, name), {"version": _LISTING_VERSION, **listing._asdict()})
    return _snapshot(model, listing.commit)


def _needed(files: list[str], with_code: bool) -> list[str]:
    """The weights come last. Pickled ones are needed only by the model, or a module of it, that has no others."""
    from huggingface_hub.utils import filter_repo_objects

    def matching(patterns: list[str]) -> list[str]:
        return list(filter_repo_objects(files, allow_patterns=patterns, ignore_patterns=_LEFT_OUT))

    needed = matching([*_FILES, "*.py"] if with_code else _FILES) + matching(["*.safetensors"])
    have_weights = {str(path.parent) for path in map(PurePosixPath, needed) if _WEIGHTS.fullmatch(path.name)}
    for name in matching(_PICKLES):
        folder = str(PurePosixPath(name).parent)
        if folder not in have_weights and ("." not in have_weights or re.search(r"\d_", folder)):
            needed.append(name)
    return needed


def _missing(model: str, listing: _Listing, with_code: bool) -> list[str]:
    folder = _snapshot(model, listing.commit)
    return [name for name in _needed(listing.files, with_code) if not (folder / name).exists()]


def _whole_copy(model: str, revision: str, with_code: bool) -> Path | None:
    for listing in filter(None, (_clients_listing(model, revision), _our_listing(model, revision))):
        if not _missing(model, listing, with_code):
            return _snapshot(model, listing.commit)
    return None


def _our_listing(model: str, revision: str) -> _Listing | None:
    stored = read_json(_listing_path(model, revision))
    return _Listing(stored["commit"], stored["files"]) if stored.get("version") == _LISTING_VERSION else None


def _clients_listing(model: str, revision: str) -> _Listing | None:
    """Newer clients keep one after `hf download`."""
    with contextlib.suppress(Exception):
        from huggingface_hub import get_cached_repo_tree

        if folder := _any_copy(model, revision):
            return _Listing(folder.name, [each.path for each in get_cached_repo_tree(model, revision=folder.name)])
    return None


def _any_copy(model: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(model, name, revision=revision) for name in ("config.json", "modules.json"))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _about_any_copy(model: str, revision: str) -> str:
    if (folder := _any_copy(model, revision)) is None:
        return ""
    return (
        " The copy in the cache may be incomplete, and would then give another model's answers. Start once with the "
        f"Hub in reach, or if you know that the copy is whole, name its folder: {folder}"
    )


def _repository(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))


def _snapshot(model: str, commit: str) -> Path:
    return _repository(model) / "snapshots" / commit


def _listing_path(model: str, revision: str) -> Path:
    """Beside the snapshots, so that it goes wherever the cache is copied."""
    return _repository(model) / "safeserve" / f"{quote(revision, safe='')}.json"
