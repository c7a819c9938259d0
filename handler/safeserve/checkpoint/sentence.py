"""A sentence-transformers folder's modules and prompts, in the old layout and the new."""

from dataclasses import dataclass
from pathlib import Path

from safeserve.checkpoint.files import AGAIN, read_config
from safeserve.checkpoint.weights import find_files, read_weights
from safeserve.core.errors import FatalError

# Old folders give a flag per mode; several modes are concatenated in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class SentenceModel:
    folder: Path
    modules: list[Path]  # each one's folder
    pooling: list[str]
    stages: list[tuple[str, Path]]  # what follows the pooling: Dense or Normalize, and its folder
    max_tokens: int | None
    prompts: dict[str, str]
    prompt: str  # the default
    pools_prompt: bool
    lower_case: bool
    strip: bool
    dimensions: int | None  # the embedding is cut to so many


def read_modules(root: Path) -> list[tuple[str, Path]]:
    """Each module's kind and folder."""
    try:
        entries = read_config(root / "modules.json", [], list)
        return [(entry["type"].rpartition(".")[2], root / entry["path"]) for entry in entries]
    except (KeyError, TypeError, AttributeError):
        raise FatalError(f"{root / 'modules.json'} must give each module's type and path. {AGAIN}") from None


def read_sentence_model(root: Path) -> SentenceModel:
    read_config(root / "modules.json", kind=list)
    modules = read_modules(root)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise FatalError(
            f"{root / 'modules.json'} lists {', '.join(kinds)}. "
            "safeserve runs a Transformer, then Pooling, then any Dense and Normalize modules."
        )
    pooling = read_config(modules[1][1] / "config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_POOLING_FLAGS):
        raise FatalError(f"{modules[1][1] / 'config.json'} must name a pooling among {', '.join(_POOLING_FLAGS)}.")
    for folder in (folder for kind, folder in modules if kind == "Dense"):
        read_config(folder / "config.json")
        read_weights(folder, find_files(folder))
    shared = read_config(root / "config_sentence_transformers.json", {})
    prompts = {name: text or "" for name, text in (shared.get("prompts") or {}).items()}
    body = read_config(modules[0][1] / "sentence_bert_config.json", {})
    return SentenceModel(
        folder=root,
        modules=[folder for _, folder in modules],
        pooling=modes,
        stages=modules[2:],
        max_tokens=body.get("max_seq_length"),
        prompts=prompts,
        prompt=prompts.get(shared.get("default_prompt_name"), ""),
        pools_prompt=pooling.get("include_prompt", True),
        lower_case=bool(body.get("do_lower_case")),
        # The versions that wrote max_seq_length also stripped each text, so that is how such a model was trained.
        strip="max_seq_length" in body,
        dimensions=shared.get("truncate_dim"),
    )
