"""Loads a transformers model and its tokenizer from a folder, and refuses to serve random weights."""

import contextlib
from typing import Any

import transformers

from safeserve.checkpoint import bounds
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import StartError
from safeserve.tasks import versions

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def import_classes(checkpoint: Checkpoint) -> None:
    """transformers imports lazily. This does the imports that loading would, and touches no tensor."""
    with contextlib.suppress(Exception):  # The engine meets the same error, and reports it.
        transformers.logging.set_verbosity_error()
        config = transformers.AutoConfig.from_pretrained(checkpoint.body, **_LOCAL)
        transformers.MODEL_MAPPING[type(config)]
        transformers.AutoModel, transformers.AutoModelForSequenceClassification  # noqa: B018
        versions.load_tokenizer(checkpoint.body, **_LOCAL)


def load(
    checkpoint: Checkpoint, auto_class: Any, unused: tuple[str, ...] = (), precision: str = "float32", **placement: Any
) -> tuple[Any, Any]:
    """Returns the model and its tokenizer. Weights whose names start with one of `unused` may be absent."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = auto_class.from_pretrained(
        checkpoint.body,
        output_loading_info=True,
        **_LOCAL,
        **versions.loading_options(checkpoint.config, precision),
        **placement,
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise StartError(
            f"{checkpoint.weights[0]} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would "
            "be random. Save the trained model itself with save_pretrained: not compiled, and with adapters merged."
        )
    return model.eval().requires_grad_(False), _load_tokenizer(checkpoint)


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        return versions.load_tokenizer(checkpoint.tokenizer, **_LOCAL)
    except OSError:
        if checkpoint.tokenizer == checkpoint.body:
            raise
    try:
        return transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer, trust_remote_code=False)
    except OSError:
        raise StartError(
            f"{checkpoint.body} has no tokenizer, and the Hub did not give that of model_name, {checkpoint.tokenizer}. "
            "Save it there with tokenizer.save_pretrained(folder)."
        ) from None


def first_position(model: Any) -> int:
    """RoBERTa, MPNet and their kin keep their first position rows for padding."""
    table = getattr(getattr(getattr(model, "base_model", model), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def find_bounds(model: Any, tokenizer: Any, stated: int | None = None) -> tuple[bounds.Bounds, list[str]]:
    rows = model.get_input_embeddings().num_embeddings
    warnings = bounds.check_vocabulary(rows, tokenizer.vocab_size, len(tokenizer))
    stated = stated or tokenizer.model_max_length
    return bounds.work_out(
        model.config.to_dict(), rows, first_position(model), stated, tokenizer.pad_token_id
    ), warnings
