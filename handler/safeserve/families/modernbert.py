"""ModernBERT, which mmBERT and Ettin's encoders are too. Most of its layers see only a window."""

from typing import ClassVar

from safeserve.core.task_names import FILL_MASK
from safeserve.families import rotary
from safeserve.families.family import ACTIVATIONS, Config, Family, Implemented, Saved, Weights
from safeserve.families.operations import Array, Attention, Operations, Tokens

# The key that gives a layer its bias, by the first of these that is in the layer's name.
_BIASES = {
    "norm": "norm_bias",
    ".attn.": "attention_bias",
    ".mlp.": "mlp_bias",
    "head.dense": "classifier_bias",
    "decoder": "decoder_bias",
}


class ModernBert(Family):
    prefix = "model."
    magnifies_rounding = True  # In int16, a token that is about to get a huge activation can be off by 9%.
    implemented: ClassVar[Implemented] = Family.implemented | {
        "hidden_activation": tuple(ACTIVATIONS),
        "classifier_activation": tuple(ACTIVATIONS),
        "classifier_pooling": ("cls", "mean"),
        "is_causal": (False,),
        "head_dim": (),
    }
    followed = (
        "attention_bias classifier_bias decoder_bias deterministic_flash_attn layer_types local_attention mlp_bias "
        "norm_bias norm_eps rope_parameters sparse_pred_ignore_index sparse_prediction"
    )

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.epsilon: float = config["norm_eps"]
        self.activation = ACTIVATIONS[config["hidden_activation"]]
        self.classifies = "mean" if config["classifier_pooling"] == "mean" else "first"
        self.attention = self.attention._replace(rotations=rotary.FULL)
        self._sliding = self.attention._replace(window=config["local_attention"] // 2 + 1, rotations=rotary.SLIDING)
        self._layer_types = config.get("layer_types") or [  # as in transformers 4
            rotary.SLIDING if layer % config["global_attn_every_n_layers"] else rotary.FULL
            for layer in range(self.layers)
        ]

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        return super().unimplemented_key(config) or rotary.unimplemented_key(config)

    def has_bias(self, layer: str) -> bool:
        switch = next((key for part, key in _BIASES.items() if part in layer), None)
        return switch is None or self.config[switch]

    def attention_in(self, layer: int) -> Attention:
        return self._sliding if self._layer_types[layer] == rotary.SLIDING else self.attention

    def weights(self, saved: Saved) -> Weights:
        config, words = self.config, saved["embeddings.tok_embeddings.weight"]
        yield "words", words
        yield "embedding_norm", saved.layer_norm("embeddings.norm")
        ropes = config.get("rope_parameters") or {  # as in transformers 4
            rotary.FULL: {"rope_theta": config["global_rope_theta"]},
            rotary.SLIDING: {"rope_theta": config["local_rope_theta"] or config["global_rope_theta"]},
        }
        for kind in rotary.LAYER_TYPES:
            yield kind, rotary.table(config, ropes[kind], self.attention.size, self.positions)
        for layer in range(self.layers):
            own = f"layers.{layer}"
            if layer:
                yield f"{layer}.attention_norm", saved.layer_norm(f"{own}.attn_norm")
            yield f"{layer}.query_key_value", saved.linear(f"{own}.attn.Wqkv")
            yield f"{layer}.attention_output", saved.linear(f"{own}.attn.Wo")
            yield f"{layer}.mlp_norm", saved.layer_norm(f"{own}.mlp_norm")
            yield from zip((f"{layer}.gate", f"{layer}.up"), saved.linear(f"{own}.mlp.Wi").halves(), strict=True)
            yield f"{layer}.down", saved.linear(f"{own}.mlp.Wo")
        yield "final_norm", saved.layer_norm("final_norm")
        if self.task:
            yield "head.hidden", saved.linear("head.dense")
            yield "head.norm", saved.layer_norm("head.norm")
            masks = self.task == FILL_MASK
            yield "head.output", saved.tied_linear("decoder", words) if masks else saved.linear("classifier")

    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        states = ops.layer_norm(ops.look_up("words", tokens.ids), "embedding_norm", self.epsilon)
        for layer in range(self.layers):
            normed = ops.layer_norm(states, f"{layer}.attention_norm", self.epsilon) if layer else states
            query, key, value = ops.thirds(ops.linear(normed, f"{layer}.query_key_value"))
            attended = ops.attention(query, key, value, tokens.texts, self.attention_in(layer), layer)
            if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
            states = ops.add(states, ops.linear(attended, f"{layer}.attention_output"))
            normed = ops.layer_norm(states, f"{layer}.mlp_norm", self.epsilon)
            gated = ops.linear(normed, f"{layer}.gate", self.activation, times=ops.linear(normed, f"{layer}.up"))
            states = ops.add(states, ops.linear(gated, f"{layer}.down"))
        return ops.layer_norm(states, "final_norm", self.epsilon)

    def head(self, ops: Operations[Array], states: Array) -> Array:
        if not self.task:
            return states
        states = ops.linear(states, "head.hidden", ACTIVATIONS[self.config["classifier_activation"]])
        return ops.linear(ops.layer_norm(states, "head.norm", self.epsilon), "head.output")
