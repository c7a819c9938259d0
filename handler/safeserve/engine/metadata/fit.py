"""Refuses weights that do not fit their config, since the model would not be the one that was trained."""

import re

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError
from safeserve.engine.metadata.config import TRUST, has_untrusted_code
from safeserve.families import head_of

# Left over from pre-training, or kept as weights by older versions.
_HARMLESS = re.compile(
    r"(^|\.)(pooler|cls|lm_head|lm_predictions|mask_predictions|vocab_\w+|discriminator_\w+|(\w+_)?predictions)\."
    r"|(position_ids|token_type_ids|\.attn\.bias|attention\.bias|masked_bias|inv_freq|version)$"
    r"|^deberta\.embeddings\.position_embeddings\."
)
_IN_A_LAYER = re.compile(r"(^|[._])(layers?|h|block)\.\d+\.")


def refuse_missing(checkpoint: Checkpoint, missing: list[str]) -> None:
    if not missing:
        return
    others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    remedy = (
        "Train with it in modules_to_save." if checkpoint.adapter else "Save the trained model with save_pretrained."
    )
    raise FatalError(
        f"{checkpoint.weights.files[0]} lacks {min(missing)}{others}, or has another shape there than config.json "
        f"gives. Those weights would be random. {TRUST if has_untrusted_code(checkpoint) else remedy}"
    )


def check(checkpoint: Checkpoint, unused: list[str], auto_class: str | None = None) -> list[str]:
    """`unused` are the saved weights that the model has no place for. Returns all that there is to warn of."""
    path, own_code = checkpoint.weights.files[0], has_untrusted_code(checkpoint)
    unused = sorted(name for name in unused if not _HARMLESS.search(name))
    if layered := list(filter(_IN_A_LAYER.search, unused)):
        raise FatalError(
            f"{path} has {len(layered)} weights that config.json has no place for, such as {layered[0]}, so the model "
            f"would not be the one that was trained. {TRUST if own_code else 'Save it again with save_pretrained.'}"
        )
    warnings = list(checkpoint.notes)
    if own_code and auto_class in (None, *checkpoint.config["auto_map"]):
        warnings.append(
            f"{checkpoint.root} is run as transformers' {checkpoint.config['model_type']}, which may differ. {TRUST}"
        )
    if unused and head_of(checkpoint) and not checkpoint.adapter:
        warnings.append(f"{path.name} has {len(unused)} weights that are not used, such as {unused[0]}.")
    if checkpoint.config.get("custom_pipelines"):
        warnings.append(
            f"config.json has custom_pipelines, which are not run. The answers are those of {checkpoint.task}."
        )
    return warnings
