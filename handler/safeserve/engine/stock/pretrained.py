"""Loads a transformers model and its tokenizer from a folder, and refuses to serve random weights."""

import contextlib
import importlib
import re
from pathlib import Path
from typing import Any

import transformers

from safeserve.checkpoint import bounds, older_transformers, vocabulary
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.weights import LOW_RANK
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.engine.stock import compat, lora, state_dict
from safeserve.families import FAMILIES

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
# Left over from pre-training, or kept as weights by older versions.
_HARMLESS = re.compile(
    r"(^|\.)(pooler|cls|lm_head|lm_predictions|mask_predictions|vocab_\w+|discriminator_\w+|(\w+_)?predictions)\."
    r"|(position_ids|token_type_ids|attn\.bias|attention\.bias|masked_bias|inv_freq|version)$"
)
_IN_A_LAYER = re.compile(r"(^|\.)(layers?|h|block)\.\d+\.")
_TRUST = "It comes with code of its own. If you trust that, set trust_remote_code."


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
        compat.load_tokenizer(checkpoint.tokenizer, local_files_only=True, trust_remote_code=False)
        if checkpoint.adapter:
            import peft  # noqa: F401


def load(checkpoint: Checkpoint, precision: str = "float32", **placement: Any) -> tuple[Any, Any, list[str]]:
    """The model, its tokenizer, and what there is to say about them."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    own_code = checkpoint.config.get("auto_map") and not checkpoint.trusted
    if (kind := checkpoint.config.get("model_type")) not in transformers.CONFIG_MAPPING and not checkpoint.trusted:
        remedy = _TRUST if own_code else "Upgrade transformers, or check the file."
        raise FatalError(
            f"{checkpoint.body / 'config.json'} has model_type {kind}, which transformers "
            f"{transformers.__version__} does not know. {remedy}"
        )
    if own_code and kind in FAMILIES and (key := FAMILIES[kind].key_for_own_code(checkpoint.config)):
        raise FatalError(f"{checkpoint.body / 'config.json'} sets {key}, which transformers would ignore. {_TRUST}")
    adapter, path = checkpoint.adapter, checkpoint.weights.files[0]
    model, report = _read(checkpoint, precision, placement)
    missing = {
        *report["missing_keys"],
        *(each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]),
    }
    if adapter:
        trained = state_dict.read(adapter.weights.files)
        missing -= lora.merge(model, adapter, trained, adapter.weights.embedding_rows())
    embeds = _loaded_for(checkpoint) == task_names.EMBEDDING
    idle: tuple[str, ...] = ()  # the parts that are never run
    if embeds:
        idle = ("pooler.",) if runs_own_decoder(model) else ("pooler.", "decoder.")
    if missing := {name for name in missing if not name.startswith(idle)}:
        remedy = "Train with it in modules_to_save." if adapter else "Save the trained model with save_pretrained."
        raise FatalError(
            f"{path} lacks {len(missing)} of the model's weights, or has them in another shape than config.json gives, "
            f"such as {min(missing)}. They would be random. {_TRUST if own_code else remedy}"
        )
    unexpected = sorted(name for name in report["unexpected_keys"] if not _HARMLESS.search(name))
    if layered := [name for name in unexpected if _IN_A_LAYER.search(name) and not name.startswith(idle)]:
        raise FatalError(
            f"{path} has {len(layered)} weights that config.json has no place for, such as {layered[0]}, so the model "
            f"would not be the one that was trained. {_TRUST if own_code else 'Save it again with save_pretrained.'}"
        )
    warnings = list(checkpoint.notes)
    if own_code and _auto_class(checkpoint).__name__ in checkpoint.config["auto_map"]:
        warnings.append(f"{checkpoint.root} is run by transformers' {type(model).__name__}, which may differ. {_TRUST}")
    if unexpected and not embeds and not adapter:
        warnings.append(f"{path.name} has {len(unexpected)} weights that are not used, such as {unexpected[0]}.")
    if checkpoint.config.get("custom_pipelines"):
        warnings.append(
            f"config.json has custom_pipelines, which are not run. The answers are those of {checkpoint.task}."
        )
    compat.keep_sparse_attention(model)
    return model.eval().requires_grad_(False), _load_tokenizer(checkpoint), warnings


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


def _read(checkpoint: Checkpoint, precision: str, placement: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    changes = older_transformers.config_changes(checkpoint.config, transformers.__version__)
    if labels := checkpoint.labels:
        changes |= {"id2label": dict(enumerate(labels)), "label2id": {label: row for row, label in enumerate(labels)}}
    if checkpoint.adapter:
        changes |= {key: checkpoint.config[key] for key in ("problem_type", "pad_token_id") if key in checkpoint.config}
    # Its own code may live in another repository.
    source = {"local_files_only": not checkpoint.trusted, "trust_remote_code": checkpoint.trusted}
    config = transformers.AutoConfig.from_pretrained(checkpoint.body, **source)
    config.update(changes)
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
        return _auto_class(checkpoint).from_pretrained(checkpoint.body, config=config, **source, **options, **placement)
    vars(config).pop("quantization_config", None)
    weights = {
        name: each for name, each in state_dict.read(checkpoint.weights.files).items() if not LOW_RANK.search(name)
    }
    stock = compat.model_class(_auto_class(checkpoint), config, checkpoint.trusted)
    model, report = stock.from_pretrained(None, config=config, state_dict=weights, **options, **placement)
    if checkpoint.generates and (checkpoint.body / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.body)
    return model, report


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    assert checkpoint.tokenizer
    options: dict[str, Any] = {"trust_remote_code": checkpoint.trusted}
    if "do_lower_case" in checkpoint.example and not checkpoint.generates:
        options["do_lower_case"] = str(checkpoint.example["do_lower_case"]).lower() == "true"
    remedy = f"Save the model's own into {checkpoint.root} with tokenizer.save_pretrained(folder)."
    try:
        tokenizer = compat.load_tokenizer(checkpoint.tokenizer, local_files_only=True, **options)
    except FatalError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions.
        if not isinstance(checkpoint.tokenizer, str):
            check_sentencepiece(checkpoint.tokenizer)
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise FatalError(f"The tokenizer in {checkpoint.tokenizer} cannot be loaded ({reason}). {remedy}") from None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer, **options)
        except OSError:
            message = f"{checkpoint.body} has no tokenizer, and the Hub did not give that of {checkpoint.tokenizer}."
            raise FatalError(f"{message} {remedy}") from None
    return tokenizer


def check_sentencepiece(folder: Path) -> None:
    """For a tokenizer that did not load. Without these packages, transformers blames tiktoken."""
    if not (found := [*folder.glob("*.model"), *folder.glob("*.spm")]):
        return
    try:
        for module in ("sentencepiece", "google.protobuf"):
            importlib.import_module(module)
    except ImportError:
        raise FatalError(f"{found[0]} is a sentencepiece tokenizer. Run: pip install sentencepiece protobuf") from None


def first_position(model: Any) -> int:
    """RoBERTa, MPNet and their kin keep their first position rows for padding."""
    table = getattr(getattr(getattr(model, "base_model", model), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def find_bounds(model: Any, tokenizer: Any, stated: int | None, asked: int, warnings: list[str]) -> bounds.Bounds:
    """`stated` outranks the tokenizer's own length, and `asked` is the setting. Adds to `warnings`."""
    config, rows, first = model.config.to_dict(), model.get_input_embeddings().num_embeddings, first_position(model)
    warnings += vocabulary.check_sizes(rows, tokenizer.vocab_size, len(tokenizer))
    own = bounds.own_limit(config, first, stated or tokenizer.model_max_length)
    if stated and bounds.reads_any_length(config):
        own = stated
    return bounds.work_out(config, rows, first, bounds.longest_text(own, asked, warnings), tokenizer.pad_token_id)
