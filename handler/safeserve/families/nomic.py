"""NomicBERT and GTE: BERT with rotary positions and a gated MLP. Each was first saved by code of its own."""

from typing import ClassVar

from safeserve.families import rotary
from safeserve.families.bert import Bert
from safeserve.families.family import ACTIVATIONS, Config, Family, Implemented, Linear, Saved, Weights, first_outside
from safeserve.families.operations import Array, Operations


class _RotaryBert(Bert):
    implemented: ClassVar[Implemented] = Family.implemented | {"hidden_act": tuple(ACTIVATIONS), "is_causal": (False,)}
    followed = f"{Bert.followed} head_dim rope_parameters"
    has_positions = False
    layer_list = "layers"
    query_key_value = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output, attention_norm = "self_attn.o_proj", "post_attention_layernorm"
    output_norm = "post_mlp_layernorm"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.has_types = bool(config["type_vocab_size"])
        self.activation = ACTIVATIONS[config["hidden_act"]]
        size = config.get("head_dim") or self.attention.size
        self.attention = self.attention._replace(size=size, rotations="rotations")

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        return super().unimplemented_key(config) or rotary.unimplemented_key(config)

    def weights(self, saved: Saved) -> Weights:
        yield from super().weights(saved)
        yield (
            "rotations",
            rotary.table(self.config, rotary.parameters(self.config), self.attention.size, self.positions),
        )

    def query_key_value_of(self, saved: Saved, own: str) -> Linear:
        return saved.linear(f"{own}.qkv") if f"{own}.qkv.weight" in saved else super().query_key_value_of(saved, own)

    def mlp_weights(self, saved: Saved, own: str) -> Weights:
        if f"{own}.mlp.up_gate_proj.weight" in saved:
            up, gate = saved.linear(f"{own}.mlp.up_gate_proj").halves()
        else:
            up, gate = saved.linear(f"{own}.mlp.up_proj"), saved.linear(f"{own}.mlp.gate_proj")
        yield f"{own}.up", up
        yield f"{own}.gate", gate
        yield f"{own}.down", saved.linear(f"{own}.mlp.down_proj")

    def mlp(self, ops: Operations[Array], states: Array, own: str) -> Array:
        gated = ops.linear(states, f"{own}.gate", self.activation, times=ops.linear(states, f"{own}.up"))
        return ops.linear(gated, f"{own}.down")


class NomicBert(_RotaryBert):
    prefix = "nomic_bert."
    renamed: ClassVar[dict[str, str]] = {
        r"^encoder\.layers": "layers",
        "^emb_ln": "embeddings.LayerNorm",
        r"\.attn\.Wqkv": ".qkv",
        r"\.attn\.out_proj": ".self_attn.o_proj",
        r"\.fc11": ".up_proj",
        r"\.fc12": ".gate_proj",
        r"\.fc2": ".down_proj",
        r"\.norm1": ".post_attention_layernorm",
        r"\.norm2": ".post_mlp_layernorm",
    }
    mask_norm = "cls.predictions.transform.layer_norm"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.mask_activation = self.activation

    def has_bias(self, layer: str) -> bool:
        return not layer.endswith(("_proj", ".qkv"))

    @classmethod
    def key_for_own_code(cls, config: Config) -> str | None:
        same_as_transformers: Implemented = {
            "activation_function": ("swiglu",),
            "causal": (False,),
            "layer_norm_epsilon": (config.get("layer_norm_eps", 1e-12),),
            "moe_every_n_layers": (0,),
            "n_head": (config.get("num_attention_heads", 12),),
            "parallel_block": (False,),
            "prenorm": (False,),
            "rotary_emb_base": (rotary.parameters({"rope_theta": 1000, **config})["rope_theta"],),
            "rotary_emb_fraction": (1,),
            "rotary_emb_interleaved": (False,),
            "rotary_emb_scale_base": (),
            "use_rms_norm": (False,),
        }
        return first_outside(config, same_as_transformers)


class Gte(_RotaryBert):
    prefix = "gte."
    renamed: ClassVar[dict[str, str]] = {
        r"^new\.": "",
        r"^encoder\.layer": "layers",
        r"\.attention\.qkv_proj": ".qkv",
        r"\.attention\.o_proj": ".self_attn.o_proj",
        r"\.attn_ln": ".post_attention_layernorm",
        r"\.mlp_ln": ".post_mlp_layernorm",
        r"^lm_head\.norm": "lm_head.layer_norm",
    }
    mask_hidden, mask_norm, mask_output = "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"

    def has_bias(self, layer: str) -> bool:
        return not layer.endswith(("up_proj", "gate_proj"))

    @classmethod
    def key_for_own_code(cls, config: Config) -> str | None:
        same_as_transformers: Implemented = {
            "layer_norm_type": ("layer_norm",),
            "logn_attention_scale": (False,),
            "position_embedding_type": ("rope",),
        }
        return first_outside(config, same_as_transformers)
