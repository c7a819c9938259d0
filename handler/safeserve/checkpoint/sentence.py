"""The sentence-transformers side of a SetFit folder, in the old layout and the new."""

from dataclasses import dataclass
from pathlib import Path

from safeserve.checkpoint.folder import Checkpoint, read_config
from safeserve.core.errors import StartError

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
    pooling: list[str]
    stages: list[tuple[str, Path]]  # what follows the pooling: Dense or Normalize, and its folder
    max_tokens: int | None
    prompt: str
    lower_case: bool
    strip: bool


def read_sentence_model(checkpoint: Checkpoint) -> SentenceModel:
    root = checkpoint.root
    modules = [(entry["type"].rpartition(".")[2], root / entry["path"]) for entry in read_config(root / "modules.json")]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise StartError(
            f"{root / 'modules.json'} lists {', '.join(kinds)}. "
            "safeserve runs a Transformer, then Pooling, then any Dense and Normalize modules."
        )
    pooling = read_config(modules[1][1] / "config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_POOLING_FLAGS):
        raise StartError(f"{modules[1][1] / 'config.json'} must name a pooling among {', '.join(_POOLING_FLAGS)}.")
    shared = read_config(root / "config_sentence_transformers.json", {})
    prompt = (shared.get("prompts") or {}).get(shared.get("default_prompt_name")) or ""
    if prompt and not pooling.get("include_prompt", True):
        raise StartError(f"{root} has a default prompt that its pooling leaves out, which safeserve does not support.")
    body = read_config(checkpoint.body / "sentence_bert_config.json", {})
    # The versions that wrote max_seq_length also stripped each text, so that is how such a model was trained.
    old = "max_seq_length" in body
    return SentenceModel(modes, modules[2:], body.get("max_seq_length"), prompt, bool(body.get("do_lower_case")), old)
