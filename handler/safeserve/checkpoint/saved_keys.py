"""Every module and key that sentence-transformers and setfit save, and what safeserve does about each.

A model whose files hold anything else is run by its own library, so nothing is ever ignored.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class Use(Enum):
    IMPLEMENTED = "safeserve applies it as the library does"
    HARMLESS = "it cannot change an answer"


class Only:
    """safeserve implements these values, and hands any other to the library."""

    def __init__(self, *values: Any) -> None:
        self.values = values


Keys = dict[str, Use | Only]


@dataclass(frozen=True)
class Handover:
    """Why a model is run by its own library."""

    reason: str
    package: str = "sentence-transformers"
    needs_trust: bool = False  # it names code that the library does not have


DENSE, SPARSE, CROSS = "SentenceTransformer", "SparseEncoder", "CrossEncoder"
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# Old folders give a flag for each mode. Several modes are concatenated in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def _implemented(*names: str) -> Keys:
    return dict.fromkeys(names, Use.IMPLEMENTED)


def _harmless(*names: str) -> Keys:
    return dict.fromkeys(names, Use.HARMLESS)


def _unless_empty(*names: str) -> Keys:
    return dict.fromkeys(names, Only(None, {}, []))


# config_setfit.json. The head itself says whether it is multi-label, and spaCy only finds the spans to classify.
SETFIT = _implemented("labels", "normalize_embeddings", "span_context") | _harmless(
    "multi_target_strategy", "spacy_model"
)

# An entry of modules.json. `kwargs` only lets a caller of the library pass arguments on.
MODULE_ENTRY = _implemented("type", "path") | _harmless("idx", "name", "kwargs")

# config_sentence_transformers.json. The probe bounds the error of every precision, which covers keep_in_fp32_modules.
MODEL: Keys = {
    **_implemented("model_type", "prompts", "default_prompt_name", "truncate_dim", "max_active_dims", "activation_fn"),
    **_harmless("__version__", "keep_in_fp32_modules"),
    **_unless_empty("requirements"),
    "similarity_fn_name": Only(None, *SIMILARITIES),
}

# The orders of modules that safeserve runs, as patterns over their names.
_STAGES = "( Dense| Normalize| LayerNorm| Dropout)*"
PIPELINES = {
    DENSE: f"Transformer|(Transformer Pooling|StaticEmbedding){_STAGES}",
    SPARSE: "(Transformer|MLMTransformer) SpladePooling",
    CROSS: "Transformer( LogitScore)?",
}

_ON_THE_POOLED_VECTOR: Keys = dict.fromkeys(
    ("module_input_name", "module_output_name"), Only(None, "sentence_embedding")
)
_SIZE = _harmless("embedding_dimension", "word_embedding_dimension")
# The config.json of each module that safeserve runs. Sizes are harmless, because the weights have to fit them.
MODULES: dict[str, Keys] = {
    "StaticEmbedding": {},  # The library reads no config for it.
    "Pooling": _implemented("pooling_mode", "include_prompt", *POOLING_FLAGS.values()) | _SIZE,
    "SpladePooling": {
        "pooling_strategy": Only("max", "sum"),
        "activation_function": Only("relu", "log1p_relu"),
        **_harmless("chunk_size"),
        **_SIZE,
    },
    "Dense": _implemented("in_features", "out_features", "bias", "activation_function", "use_residual")
    | _ON_THE_POOLED_VECTOR,
    "Normalize": _ON_THE_POOLED_VECTOR,
    "LayerNorm": _implemented("dimension"),
    "Dropout": _harmless("dropout"),
    "LogitScore": _implemented("true_token_id", "false_token_id") | {"module_input_name": Only("causal_logits")},
}
# The language models whose LogitScore safeserve works out itself. Others may scale or cap their logits.
PLAIN_LOGITS = ("llama", "mistral", "qwen2", "qwen3")
TRANSFORMERS = ("Transformer", "MLMTransformer")
# The library runs these whatever their keys are, as it does any module that this file does not name.
LIBRARY_MODULES = (
    *("BoW", "CNN", "LSTM", "WeightedLayerPooling", "WordEmbeddings", "WordWeights", "Router", "Asym"),
    *("SparseAutoEncoder", "SparseStaticEmbedding", "CLIPModel"),
)

# For each kind of model: its Transformer's task, the output that is taken, and the name that the output gets.
_TRANSFORMER_ROLES = {
    DENSE: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    SPARSE: ("fill-mask", "logits", "token_embeddings"),
    CROSS: ("sequence-classification", "logits", "scores"),
}


def transformer_keys(kind: str, scores_logits: bool = False) -> Keys:
    """Of sentence_bert_config.json. A tokenizer with a chat template adds the modality `message`."""
    task, output, name = ("text-generation", "logits", "causal_logits") if scores_logits else _TRANSFORMER_ROLES[kind]
    method = {"method": "forward", "method_output_name": output}
    with_messages = [] if kind == SPARSE else [{"text": method, "message": method | {"format": "flat"}}]
    return {
        **_implemented("max_seq_length", "do_lower_case"),
        **_harmless("unpad_inputs"),
        **_unless_empty("processing_kwargs", "query_length", "document_length", "query_expansion"),
        **_unless_empty("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"),
        **_unless_empty("model_kwargs", "processor_kwargs", "config_kwargs"),
        "transformer_task": Only(task),
        "modality_config": Only({"text": method}, *with_messages),
        "module_output_name": Only(name),
    }


def unimplemented(config: dict[str, Any], keys: Keys) -> list[str]:
    """The keys of this config that only the library can apply."""
    found = []
    for name, value in config.items():
        use = keys.get(name)
        if use is None or (isinstance(use, Only) and value not in use.values):
            found.append(name)
    return found
