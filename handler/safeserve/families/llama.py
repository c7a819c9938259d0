"""Llama, and the families that differ from it by a switch: Mistral, Qwen2 and Qwen3."""

from typing import ClassVar

from safeserve.families import rotary
from safeserve.families.family import Config, Family, Implemented, Saved, Weights
from safeserve.families.operations import Array, Attention, Operations, Tokens

_LINEARS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_IMPLEMENTED: Implemented = {
    **Family.implemented,
    **rotary.IMPLEMENTED,
    "hidden_act": ("silu",),
    "pretraining_tp": (1,),
    "is_causal": (True,),
    "attention_chunk_size": (),
}


class Llama(Family):
    generates = True
    prefix = "model."
    implemented: ClassVar[Implemented] = _IMPLEMENTED | {"sliding_window": ()}
    has_window = False
    norms_heads = False  # each head's query and key

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        heads = config["num_attention_heads"]
        self.attention = Attention(
            heads,
            key_heads=config.get("num_key_value_heads") or heads,
            size=config.get("head_dim") or config["hidden_size"] // heads,
            causal=True,
            window=config.get("sliding_window") if self.has_window else None,
            rotations="rotations",
        )
        self.epsilon: float = config["rms_norm_eps"]

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        return super().unimplemented_key({**config, **rotary.parameters(config)})

    def weights(self, saved: Saved) -> Weights:
        words = saved["embed_tokens.weight"]
        yield "words", words
        yield "rotations", rotary.table(self.config, self.attention.size, self.positions)
        for layer in range(self.layers):
            own = f"layers.{layer}"
            yield f"{layer}.attention_norm", saved[f"{own}.input_layernorm.weight"]
            yield f"{layer}.mlp_norm", saved[f"{own}.post_attention_layernorm.weight"]
            if self.norms_heads:
                yield f"{layer}.query_norm", saved[f"{own}.self_attn.q_norm.weight"]
                yield f"{layer}.key_norm", saved[f"{own}.self_attn.k_norm.weight"]
            for name, part in _LINEARS.items():
                yield f"{layer}.{name}", saved.linear(f"{own}.{part}")
        yield "final_norm", saved["norm.weight"]
        yield "output", saved.tied_linear("lm_head", words)

    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        states = ops.look_up("words", tokens.ids)
        for layer in range(self.layers):
            normed = ops.rms_norm(states, f"{layer}.attention_norm", self.epsilon)
            query, key = ops.linear(normed, f"{layer}.query"), ops.linear(normed, f"{layer}.key")
            if self.norms_heads:
                query = ops.rms_norm(query, f"{layer}.query_norm", self.epsilon)
                key = ops.rms_norm(key, f"{layer}.key_norm", self.epsilon)
            value = ops.linear(normed, f"{layer}.value")
            attended = ops.attention(query, key, value, tokens.texts, self.attention, layer)
            if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
            states = ops.add(states, ops.linear(attended, f"{layer}.attention_output"))
            normed = ops.rms_norm(states, f"{layer}.mlp_norm", self.epsilon)
            gated = ops.activate(ops.linear(normed, f"{layer}.gate"), "silu", times=ops.linear(normed, f"{layer}.up"))
            states = ops.add(states, ops.linear(gated, f"{layer}.down"))
        return ops.rms_norm(states, "final_norm", self.epsilon)

    def head(self, ops: Operations[Array], states: Array) -> Array:
        return ops.linear(states, "output")


class Mistral(Llama):
    implemented: ClassVar[Implemented] = _IMPLEMENTED | {"layer_types": ()}  # With those, only some have the window.
    has_window = True


class Qwen2(Llama):
    implemented: ClassVar[Implemented] = _IMPLEMENTED | {"use_sliding_window": (False,)}


class Qwen3(Qwen2):
    norms_heads = True
