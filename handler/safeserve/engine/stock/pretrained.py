"""Loads a transformers model and its tokenizer from a folder, and refuses to serve random weights."""

import contextlib
import importlib
from typing import Any

import transformers

from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.weights import LOW_RANK
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.engine.metadata import fit
from safeserve.engine.metadata.config import load_config, source_of
from safeserve.engine.metadata.tokenizer import load_tokenizer, read_tokenizer
from safeserve.engine.stock import compat, lora, state_dict

_CLASSES = {
    task_names.CLASSIFICATION: "AutoModelForSequenceClassification",
    task_names.EMBEDDING: "AutoModel",
    task_names.TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    task_names.QUESTION_ANSWERING: "AutoModelForQuestionAnswering",
    task_names.FILL_MASK: "AutoModelForMaskedLM",
    task_names.CAUSAL: "AutoModelForCausalLM",
    task_names.SEQ2SEQ[0]: "AutoModelForSeq2SeqLM",
}
# AutoModel would add a decoder, which sentence-transformers does not save.
_ENCODER_CLASSES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
    "switch_transformers": "SwitchTransformersEncoderModel",
    "t5gemma": "T5GemmaEncoderModel",
}


def import_classes(checkpoint: Checkpoint) -> None:
    """transformers imports lazily. This does the imports that loading would, and touches no tensor."""
    with contextlib.suppress(Exception):  # The engine meets the same error, and reports it.
        transformers.logging.set_verbosity_error()
        if checkpoint.handover:
            importlib.import_module(checkpoint.handover.package.replace("-", "_"))
        if checkpoint.tokenizer is None:
            return
        config = transformers.AutoConfig.from_pretrained(
            checkpoint.body, local_files_only=True, trust_remote_code=False
        )
        transformers.MODEL_MAPPING[type(config)]
        _auto_class(checkpoint)
        read_tokenizer(checkpoint.tokenizer, local_files_only=True, trust_remote_code=False)
        if checkpoint.adapter:
            import peft  # noqa: F401


def load(checkpoint: Checkpoint, precision: str = "float32", **placement: Any) -> tuple[Any, Any, list[str]]:
    """The model, its tokenizer, and what there is to say about them."""
    transformers.logging.disable_progress_bar()
    model, report = _read(checkpoint, load_config(checkpoint), precision, placement)
    missing = {
        *report["missing_keys"],
        *(each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]),
    }
    if adapter := checkpoint.adapter:
        trained = state_dict.read(adapter.weights.files)
        missing -= lora.merge(model, adapter, trained, adapter.weights.embedding_rows())
    idle: tuple[str, ...] = ()  # the parts that are never run
    if _loaded_for(checkpoint) == task_names.EMBEDDING:
        idle = ("pooler.",) if runs_own_decoder(model) else ("pooler.", "decoder.")
    fit.refuse_missing(checkpoint, [name for name in missing if not name.startswith(idle)])
    unused = [name for name in report["unexpected_keys"] if not name.startswith(idle)]
    warnings = fit.check(checkpoint, unused, _auto_class(checkpoint).__name__)
    compat.keep_sparse_attention(model)
    return model.eval().requires_grad_(False), load_tokenizer(checkpoint), warnings


def runs_own_decoder(model: Any) -> bool:
    """BART and its kin give their decoder the text itself, and their embedding is the decoder's output."""
    return model.config.model_type in ("bart", "mbart", "mvp", "plbart", "led", "bigbird_pegasus")


def _loaded_for(checkpoint: Checkpoint) -> str:
    """The task of the transformers model, which may be only a part of what is served."""
    if checkpoint.sparse:
        return task_names.FILL_MASK
    if checkpoint.scored_tokens:
        return task_names.CAUSAL
    return task_names.EMBEDDING if checkpoint.head else checkpoint.task


def _auto_class(checkpoint: Checkpoint) -> Any:
    task = _loaded_for(checkpoint)
    if task == task_names.EMBEDDING and checkpoint.config.get("model_type") in _ENCODER_CLASSES:
        return getattr(transformers, _ENCODER_CLASSES[checkpoint.config["model_type"]])
    return getattr(transformers, _CLASSES[task])


def _read(checkpoint: Checkpoint, config: Any, precision: str, placement: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if placement.keys() & {"tp_plan", "distributed_config"} and not getattr(config, "base_model_tp_plan", None):
        raise FatalError(
            f"transformers {transformers.__version__} has no tensor parallelism for {config.model_type}. "
            "Use model_parallel instead of num_shard."
        )
    if config.model_type == "t5gemma" and _loaded_for(checkpoint) == task_names.EMBEDDING:
        config.is_encoder_decoder = False  # Its encoder's class insists.
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, **compat.dtype_option(precision)}
    # Beside an adapter's config, transformers would load that adapter by itself.
    if not checkpoint.weights.repairs and not (checkpoint.body / "adapter_config.json").exists():
        return _auto_class(checkpoint).from_pretrained(
            checkpoint.body, config=config, **source_of(checkpoint), **options, **placement
        )
    vars(config).pop("quantization_config", None)
    weights = {
        name: each for name, each in state_dict.read(checkpoint.weights.files).items() if not LOW_RANK.search(name)
    }
    stock = compat.model_class(_auto_class(checkpoint), config, checkpoint.trusted)
    model, report = stock.from_pretrained(None, config=config, state_dict=weights, **options, **placement)
    if checkpoint.generates and (checkpoint.body / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.body)
    return model, report


def first_position(model: Any) -> int:
    """RoBERTa, MPNet and their kin keep their first position rows for padding."""
    table = getattr(getattr(getattr(model, "base_model", model), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
