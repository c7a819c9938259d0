"""The architectures that the mode native implements, and the names that each gives to its weights."""

from collections.abc import Collection
from typing import Any, NamedTuple

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names


class Family(NamedTuple):
    prefix: str  # of the body's weights, in a model that has a head
    layers: str
    query_key_value: tuple[str, str, str]
    attention_output: str
    attention_norm: str
    up: str
    down: str
    output_norm: str
    classifier: tuple[str, str, str]  # a linear layer, its activation, and the last linear layer
    mask_filler: tuple[str, str, str, str]  # a linear layer, a norm, the decoder, and the name of the decoder's bias


_BERT = Family(
    prefix="bert.",
    layers="encoder.layer",
    query_key_value=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
    classifier=("pooler.dense", "tanh", "classifier"),
    mask_filler=(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions.bias",
    ),
)
_ROBERTA = _BERT._replace(
    prefix="roberta.",
    classifier=("classifier.dense", "tanh", "classifier.out_proj"),
    mask_filler=("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"),
)
_MPNET = _ROBERTA._replace(
    prefix="mpnet.",
    query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = Family(
    prefix="distilbert.",
    layers="transformer.layer",
    query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
    classifier=("pre_classifier", "relu", "classifier"),
    mask_filler=("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"),
)
FAMILIES = {
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
    "mpnet": _MPNET,
    "distilbert": _DISTILBERT,
}

# The keys of config.json that change how these architectures compute, with the values that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("hidden_act", "activation"), ("gelu", "gelu_python")),
    **dict.fromkeys(("is_decoder", "add_cross_attention", "is_causal"), (False,)),
    **dict.fromkeys(("pruned_heads", "auto_map"), ({},)),
    "position_embedding_type": ("absolute",),
}


GENERATORS = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_IN_GENERATORS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("add_cross_attention", "scale_attn_by_inverse_layer_idx"), (False,)),
    **dict.fromkeys(("scale_attn_weights", "is_causal"), (True,)),
    **dict.fromkeys(("pruned_heads", "auto_map"), ({},)),
    **dict.fromkeys(("pretraining_tp", "partial_rotary_factor"), (1,)),
    **dict.fromkeys(
        ("rope_type", "type"), ("default", "linear", "llama3", "yarn")
    ),  # The others change with the length.
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "hidden_act": ("silu",),
}


def why_generator_is_not_native(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return _not_implemented(config | rope, GENERATORS, _IN_GENERATORS)


def _not_implemented(
    config: dict[str, Any], kinds: Collection[str], implemented: dict[str, tuple[Any, ...]]
) -> str | None:
    if (kind := config.get("model_type")) not in kinds:
        return f"it implements {', '.join(kinds)}, and this model is a {kind}"
    for name, values in implemented.items():
        if config.get(name) is not None and config[name] not in values:
            return f"it does not implement the {name} that config.json sets"
    return None


def why_not_native(checkpoint: Checkpoint) -> str | None:
    """As an encoder, which is the kind that runs without torch."""
    config, sentence = checkpoint.config, checkpoint.sentence
    if checkpoint.generates or checkpoint.sparse or (sentence and not sentence.has_network):
        return "it does not implement this kind of model"
    if cause := _not_implemented(config, FAMILIES, _IMPLEMENTED):
        return cause
    if checkpoint.adapter:
        return "it does not merge adapters. An archive from `safeserve package` has the merged weights"
    return None


def head_of(checkpoint: Checkpoint) -> str | None:
    """The task whose head follows the body. None where the states themselves are wanted."""
    return None if checkpoint.head or checkpoint.task == task_names.EMBEDDING else checkpoint.task
