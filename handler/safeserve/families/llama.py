"""Llama, and the families that differ from it by a switch: Mistral, Qwen2 and Qwen3."""

from typing import ClassVar

from safeserve.core.task_names import CAUSAL, QUESTION_ANSWERING, TOKEN_CLASSIFICATION
from safeserve.families import rotary
from safeserve.families.family import Config, Family, Floats, Implemented, Linear, Saved, Weights
from safeserve.families.operations import Activation, Array, Attention, Operations, Tokens

_LINEARS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_IMPLEMENTED: Implemented = Family.implemented | {
    "hidden_act": ("silu",),
    "pretraining_tp": (1,),
    "attention_chunk_size": (),
}


class Llama(Family):
    generates = True
    prefix = "model."
    renamed: ClassVar[dict[str, str]] = {r"^transformer\.": ""}  # in a model that answers questions
    implemented: ClassVar[Implemented] = _IMPLEMENTED | {"sliding_window": ()}
    followed = "attention_bias head_dim mlp_bias num_key_value_heads rms_norm_eps rope_parameters"
    layer_types: ClassVar[tuple[str, ...]] = (rotary.FULL,)
    classifies = "last"
    activation: Activation = "silu"
    norms: ClassVar[dict[str, str]] = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        heads = config["num_attention_heads"]
        self.attention = Attention(
            heads,
            key_heads=config.get("num_key_value_heads") or heads,
            size=config.get("head_dim") or config["hidden_size"] // heads,
            causal=config.get("is_causal") is not False,
            rotations="rotations",
        )
        self.epsilon: float = config["rms_norm_eps"]
        self.skipped_last = None if "scored_tokens" in config else config.get("pad_token_id")

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        if set(config.get("layer_types") or ()) - set(cls.layer_types):
            return "layer_types"
        return super().unimplemented_key(config) or rotary.unimplemented_key(config)

    def has_bias(self, layer: str) -> bool:
        if layer == "score":
            return self.task == TOKEN_CLASSIFICATION and self.config.get("token_classification_bias", True)
        return self.has_bias_in_layers(layer) if layer.startswith("layers.") else layer == "qa_outputs"

    def has_bias_in_layers(self, layer: str) -> bool:
        return bool(self.config.get("mlp_bias" if ".mlp." in layer else "attention_bias"))

    def weights(self, saved: Saved) -> Weights:
        words = saved["embed_tokens.weight"]
        yield "words", words
        yield (
            "rotations",
            rotary.table(self.config, rotary.parameters(self.config), self.attention.size, self.positions),
        )
        yield from self.layer_weights(saved)
        yield from self.head_weights(saved, words)

    def layer_weights(self, saved: Saved) -> Weights:
        for layer in range(self.layers):
            for name, part in self.norms.items():
                yield f"{layer}.{name}", saved[f"layers.{layer}.{part}.weight"]
            for name, part in _LINEARS.items():
                yield f"{layer}.{name}", saved.linear(f"layers.{layer}.{part}")
        yield "final_norm", saved["norm.weight"]

    def head_weights(self, saved: Saved, words: Floats) -> Weights:
        if self.task == CAUSAL:
            yield "output", saved.tied_linear("lm_head", words)
        elif self.task and "scored_tokens" in self.config:  # A reranker's score is the logit of yes, less that of no.
            yes, no = self.config["scored_tokens"]
            weight, bias = (
                each[[yes]] - (0 if no is None else each[[no]]) for each in saved.tied_linear("lm_head", words)
            )
            yield "head.output", Linear(weight, bias)
        elif self.task:
            yield "head.output", saved.linear("qa_outputs" if self.task == QUESTION_ANSWERING else "score")

    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        def norm(x: Array, layer: int, name: str) -> Array:
            return ops.rms_norm(x, f"{layer}.{name}", self.epsilon) if name in self.norms else x

        states = ops.look_up("words", tokens.ids)
        for layer in range(self.layers):
            normed = norm(states, layer, "attention_norm")
            query = norm(ops.linear(normed, f"{layer}.query"), layer, "query_norm")
            key = norm(ops.linear(normed, f"{layer}.key"), layer, "key_norm")
            value = ops.linear(normed, f"{layer}.value")
            attended = ops.attention(query, key, value, tokens.texts, self.attention_in(layer), layer)
            if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
            states = ops.add(states, norm(ops.linear(attended, f"{layer}.attention_output"), layer, "attended_norm"))
            normed = norm(states, layer, "mlp_norm")
            gated = ops.linear(normed, f"{layer}.gate", self.activation, times=ops.linear(normed, f"{layer}.up"))
            states = ops.add(states, norm(ops.linear(gated, f"{layer}.down"), layer, "mixed_norm"))
        return ops.rms_norm(states, "final_norm", self.epsilon)

    def head(self, ops: Operations[Array], states: Array) -> Array:
        return ops.linear(states, "output" if self.task == CAUSAL else "head.output") if self.task else states


class Mistral(Llama):
    # With layer_types, only some layers have the window.
    implemented: ClassVar[Implemented] = _IMPLEMENTED | {"layer_types": (), "is_causal": (True,)}
    followed = "head_dim num_key_value_heads rms_norm_eps rope_parameters sliding_window"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.attention = self.attention._replace(window=config.get("sliding_window"))

    def has_bias_in_layers(self, layer: str) -> bool:
        return False


class Qwen2(Llama):
    implemented: ClassVar[Implemented] = _IMPLEMENTED | {"use_sliding_window": (False,)}
    followed = f"{Mistral.followed} layer_types max_window_layers"

    def has_bias_in_layers(self, layer: str) -> bool:
        return layer.endswith(("q_proj", "k_proj", "v_proj"))


class Qwen3(Qwen2):
    followed = f"{Qwen2.followed} attention_bias"
    norms: ClassVar[dict[str, str]] = Llama.norms | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}

    def has_bias_in_layers(self, layer: str) -> bool:
        return ".self_attn." in layer and bool(self.config.get("attention_bias"))
