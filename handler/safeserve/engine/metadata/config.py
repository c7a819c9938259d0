"""Loads a model's config, and refuses one that transformers would misread."""

from typing import Any

import transformers

from safeserve.checkpoint import older_transformers
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError
from safeserve.families import FAMILIES

TRUST = "It comes with code of its own. If you trust that, set trust_remote_code."


def has_untrusted_code(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.config.get("auto_map")) and not checkpoint.trusted


def source_of(checkpoint: Checkpoint) -> dict[str, bool]:
    """For from_pretrained. A model's own code may live in another repository."""
    return {"local_files_only": not checkpoint.trusted, "trust_remote_code": checkpoint.trusted}


def load_config(checkpoint: Checkpoint) -> Any:
    transformers.logging.set_verbosity_error()
    path, kind, own_code = (
        checkpoint.body / "config.json",
        checkpoint.config.get("model_type"),
        has_untrusted_code(checkpoint),
    )
    if kind not in transformers.CONFIG_MAPPING and not checkpoint.trusted:
        remedy = TRUST if own_code else "Upgrade transformers, or check the file."
        raise FatalError(
            f"{path} has model_type {kind}, which transformers {transformers.__version__} does not know. {remedy}"
        )
    if own_code and kind in FAMILIES and (key := FAMILIES[kind].key_for_own_code(checkpoint.config)):
        raise FatalError(f"{path} sets {key}, which transformers would ignore. {TRUST}")
    changes = older_transformers.config_changes(checkpoint.config, transformers.__version__)
    if labels := checkpoint.labels:
        changes |= {"id2label": dict(enumerate(labels)), "label2id": {label: row for row, label in enumerate(labels)}}
    if checkpoint.adapter:
        changes |= {key: checkpoint.config[key] for key in ("problem_type", "pad_token_id") if key in checkpoint.config}
    config = transformers.AutoConfig.from_pretrained(checkpoint.body, **source_of(checkpoint))
    config.update(changes)
    return config
