"""ALBERT: BERT with small embeddings, and with layers that share their weights."""

from typing import ClassVar

from safeserve.families.bert import Bert
from safeserve.families.family import ACTIVATIONS, Config, Implemented, Saved, Weights
from safeserve.families.operations import Array, Operations, Tokens


class Albert(Bert):
    prefix = "albert."
    implemented: ClassVar[Implemented] = Bert.implemented | {"hidden_act": tuple(ACTIVATIONS)}
    followed = f"{Bert.followed} embedding_size inner_group_num num_hidden_groups"

    query_key_value = ("attention.query", "attention.key", "attention.value")
    attention_output, attention_norm = "attention.dense", "attention.LayerNorm"
    up, down, output_norm = "ffn", "ffn_output", "full_layer_layer_norm"

    classifier_hidden = "pooler"
    mask_hidden, mask_norm = "predictions.dense", "predictions.LayerNorm"
    mask_output, mask_bias = "predictions.decoder", "predictions.bias"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.activation = self.mask_activation = ACTIVATIONS[config["hidden_act"]]
        repeats = self.layers / config["num_hidden_groups"]  # of each group
        self.blocks = [
            f"encoder.albert_layer_groups.{int(turn / repeats)}.albert_layers.{inner}"
            for turn in range(self.layers)
            for inner in range(config["inner_group_num"])
        ]
        self.layers = len(self.blocks)

    def weights(self, saved: Saved) -> Weights:
        yield from super().weights(saved)
        yield "projection", saved.linear("encoder.embedding_hidden_mapping_in")

    def embed(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        return ops.linear(super().embed(ops, tokens), "projection")
