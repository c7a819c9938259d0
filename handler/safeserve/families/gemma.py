"""Gemma 3 as an encoder, which is what EmbeddingGemma is: Qwen3 with more norms, and a window in most layers."""

import math
from typing import ClassVar

from safeserve.families import rotary
from safeserve.families.family import ACTIVATIONS, Config, Family, Implemented, Linear, Saved, Weights
from safeserve.families.llama import Qwen3
from safeserve.families.operations import Attention


class Gemma3(Qwen3):
    generates = False
    layer_types = rotary.LAYER_TYPES
    implemented: ClassVar[Implemented] = Family.implemented | {
        "hidden_activation": tuple(ACTIVATIONS),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "is_causal": (),
    }
    followed = f"{Qwen3.followed} query_pre_attn_scalar use_bidirectional_attention"
    norms: ClassVar[dict[str, str]] = Qwen3.norms | {
        "attended_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mixed_norm": "post_feedforward_layernorm",
    }

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.activation = ACTIVATIONS[config["hidden_activation"]]
        causal, window = not config.get("use_bidirectional_attention"), config["sliding_window"]
        self.attention = self.attention._replace(causal=causal, rotations=rotary.FULL)
        # Where it looks both ways, each side gets half of the window.
        self._sliding = self.attention._replace(window=window if causal else window // 2 + 1, rotations=rotary.SLIDING)

    def attention_in(self, layer: int) -> Attention:
        return self._sliding if self.config["layer_types"][layer] == rotary.SLIDING else self.attention

    def weights(self, saved: Saved) -> Weights:
        config, words = self.config, saved["embed_tokens.weight"]
        words *= math.sqrt(config["hidden_size"])
        yield "words", words
        ropes = config.get("rope_parameters") or {  # as in transformers 4
            rotary.FULL: rotary.parameters(config),
            rotary.SLIDING: {"rope_theta": config["rope_local_base_freq"]},
        }
        for kind in rotary.LAYER_TYPES:
            yield kind, rotary.table(config, ropes[kind], self.attention.size, self.positions)
        query_scale = math.sqrt(self.attention.size / config["query_pre_attn_scalar"])
        for name, each in self.layer_weights(saved):
            if isinstance(each, Linear):
                yield name, each
            else:  # Its norms save their gains less 1.
                yield name, (1 + each) * (query_scale if name.endswith("query_norm") else 1)
        yield from self.head_weights(saved, words)
