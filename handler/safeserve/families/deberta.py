"""DeBERTa v2 and v3: BERT whose attention also matches each query and each key with the distance between them."""

import math
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from safeserve.families.bert import Bert
from safeserve.families.family import ACTIVATIONS, Config, Family, Floats, Implemented, Linear, Saved, Weights
from safeserve.families.operations import Array, Attention, Operations, Tokens


class Deberta(Bert):
    prefix = "deberta."
    implemented: ClassVar[Implemented] = Family.implemented | {
        "hidden_act": tuple(ACTIVATIONS),
        "pooler_hidden_act": tuple(ACTIVATIONS),
        "conv_act": tuple(ACTIVATIONS),
        "conv_kernel_size": (0, 3),
        "conv_groups": (1,),
    }
    followed = (
        f"{Bert.followed} legacy max_relative_positions pooler_hidden_size pos_att_type position_biased_input "
        "relative_attention"
    )
    query_key_value = ("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj")

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.has_types, self.has_positions = config["type_vocab_size"] > 0, config["position_biased_input"]
        self.activation = self.mask_activation = ACTIVATIONS[config["hidden_act"]]
        self.classifier_activation = ACTIVATIONS[config["pooler_hidden_act"]]
        if not config.get("legacy", True):
            self.mask_hidden, self.mask_norm = "lm_predictions.lm_head.dense", "lm_predictions.lm_head.LayerNorm"
            self.mask_output, self.mask_bias = "lm_predictions.lm_head.decoder", "lm_predictions.lm_head.bias"
        self.attention = self.attention._replace(size=config.get("attention_head_size") or self.attention.size)
        self._terms = {"c2p", "p2c"} & set(config["pos_att_type"] or ())  # content to position, and the reverse
        self._query_scale = 1 / math.sqrt(1 + len(self._terms))
        self._convolves = bool(config.get("conv_kernel_size"))

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        projects = config.get("embedding_size") not in (None, config.get("hidden_size"))
        return "embedding_size" if projects else super().unimplemented_key(config)

    def attention_in(self, layer: int) -> Attention:
        if not self.config["relative_attention"]:
            return self.attention
        return self.attention._replace(buckets="buckets", positions=f"{self.blocks[layer]}.positions")

    def weights(self, saved: Saved) -> Weights:
        yield from super().weights(saved)
        if self._convolves:
            weight = saved["encoder.conv.conv.weight"].transpose(0, 2, 1)  # [outputs, neighbours, inputs]
            yield "convolution", Linear(weight.reshape(len(weight), -1), saved["encoder.conv.conv.bias"])
            yield "convolution_norm", saved.layer_norm("encoder.conv.LayerNorm")
        if self.config["relative_attention"]:
            yield "buckets", distance_buckets(self.config, self.positions)
            table = self._position_table(saved)
            for own in self.blocks:
                keys, queries = (self._projected(saved, own, table, part) for part in ("key", "query"))
                yield f"{own}.positions", np.stack([keys, queries * self._query_scale])

    def query_key_value_of(self, saved: Saved, own: str) -> Linear:
        layer = super().query_key_value_of(saved, own)
        for part in layer:
            part[: len(part) // 3] *= self._query_scale
        return layer

    def _position_table(self, saved: Saved) -> Floats:
        table = saved.with_rows("encoder.rel_embeddings.weight", 2 * _span(self.config))
        if "layer_norm" not in self.config.get("norm_rel_ebd", "none").lower():
            return table
        gains, shifts = saved.layer_norm("encoder.LayerNorm")
        centred = table - table.mean(axis=1, keepdims=True)
        return centred / np.sqrt(table.var(axis=1, keepdims=True) + self.epsilon) * gains + shifts

    def _projected(self, saved: Saved, own: str, table: Floats, part: str) -> Floats:
        """[heads, buckets, size]. transformers works this out again in every forward pass."""
        heads, size = self.attention.heads, self.attention.size
        if {"key": "c2p", "query": "p2c"}[part] not in self._terms:
            return np.zeros((heads, len(table), size), np.float32)
        name = f"{part}_proj" if self.config.get("share_att_key") else f"pos_{part}_proj"
        weight, bias = saved.linear(f"{own}.attention.self.{name}")
        return (table @ weight.T + bias).reshape(-1, heads, size).transpose(1, 0, 2)

    def block(self, ops: Operations[Array], states: Array, tokens: Tokens[Array], layer: int) -> Array:
        output = super().block(ops, states, tokens, layer)
        if layer or not self._convolves:
            return output
        nearby = ops.with_neighbours(states, tokens.positions)
        if self.layers == 1 and tokens.wanted is not None:
            nearby = ops.take(nearby, tokens.wanted)
        convolved = ops.linear(nearby, "convolution", ACTIVATIONS[self.config.get("conv_act", "tanh")])
        return ops.layer_norm(convolved, "convolution_norm", self.epsilon, plus=output)


def _longest(config: Config) -> int:
    return config["max_relative_positions" if config["max_relative_positions"] > 0 else "max_position_embeddings"]


def _span(config: Config) -> int:
    """The position table's rows for each direction."""
    return config["position_buckets"] if config.get("position_buckets", -1) > 0 else _longest(config)


def distance_buckets(config: Config, farthest: int) -> NDArray[np.int64]:
    """The row of the position table for each distance from -farthest to farthest.

    With position_buckets, the nearer half of each side's rows take one distance each, and the rest ever more.
    """
    distances, longest, span = np.arange(-farthest, farthest + 1), _longest(config), _span(config)
    if config.get("position_buckets", -1) > 0:
        exact = span // 2
        growth = np.log(np.maximum(np.abs(distances), exact) / exact) / np.log((longest - 1) / exact)
        coarse = np.sign(distances) * (np.ceil(growth * (exact - 1)).astype(np.int64) + exact)
        distances = np.where(np.abs(distances) <= exact, distances, coarse)
    return np.clip(distances + span, 0, 2 * span - 1)
