"""GPT-2."""

from typing import ClassVar

from safeserve.families.family import Config, Family, Implemented, Linear, Saved, Weights
from safeserve.families.operations import Array, Operations, Tokens

_LINEARS = {"query_key_value": "attn.c_attn", "attention_output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


class Gpt2(Family):
    encodes, generates = False, True
    prefix = "transformer."
    implemented: ClassVar[Implemented] = Family.implemented | {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "is_causal": (True,),
        "sliding_window": (),
        "attention_chunk_size": (),
    }
    followed = "layer_norm_epsilon n_embd n_head n_inner n_layer n_positions reorder_and_upcast_attn"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.attention = self.attention._replace(causal=True)
        self.epsilon: float = config["layer_norm_epsilon"]

    def has_bias(self, layer: str) -> bool:
        return layer != "lm_head"

    def weights(self, saved: Saved) -> Weights:
        words = saved["wte.weight"]
        yield "words", words
        yield "positions", saved["wpe.weight"]
        for layer in range(self.layers):
            yield f"{layer}.attention_norm", saved.layer_norm(f"h.{layer}.ln_1")
            yield f"{layer}.mlp_norm", saved.layer_norm(f"h.{layer}.ln_2")
            for name, part in _LINEARS.items():  # It saves them as [inputs, outputs].
                yield (
                    f"{layer}.{name}",
                    Linear(saved[f"h.{layer}.{part}.weight"].T.copy(), saved[f"h.{layer}.{part}.bias"]),
                )
        yield "final_norm", saved.layer_norm("ln_f")
        yield "output", saved.tied_linear("lm_head", words)

    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        states = ops.add(ops.look_up("words", tokens.ids), ops.look_up("positions", tokens.positions))
        for layer in range(self.layers):
            normed = ops.layer_norm(states, f"{layer}.attention_norm", self.epsilon)
            query, key, value = ops.thirds(ops.linear(normed, f"{layer}.query_key_value"))
            attended = ops.attention(query, key, value, tokens.texts, self.attention, layer)
            if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
            states = ops.add(states, ops.linear(attended, f"{layer}.attention_output"))
            normed = ops.layer_norm(states, f"{layer}.mlp_norm", self.epsilon)
            states = ops.add(states, ops.linear(ops.linear(normed, f"{layer}.up", "gelu_tanh"), f"{layer}.down"))
        return ops.layer_norm(states, "final_norm", self.epsilon)

    def head(self, ops: Operations[Array], states: Array) -> Array:
        return ops.linear(states, "output")
