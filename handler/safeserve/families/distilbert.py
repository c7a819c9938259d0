"""DistilBERT: BERT without token types, and with other names."""

from typing import ClassVar

from safeserve.families.bert import Bert
from safeserve.families.family import Config, Implemented


class DistilBert(Bert):
    prefix = "distilbert."
    implemented: ClassVar[Implemented] = Bert.implemented | {"activation": ("gelu", "gelu_python")}
    followed = "dim hidden_dim n_heads n_layers sinusoidal_pos_embds"
    has_types = False

    layer_list = "transformer.layer"
    query_key_value = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
    attention_output, attention_norm = "attention.out_lin", "sa_layer_norm"
    up, down, output_norm = "ffn.lin1", "ffn.lin2", "output_layer_norm"

    classifier_hidden, classifier_activation = "pre_classifier", "relu"
    mask_hidden, mask_norm = "vocab_transform", "vocab_layer_norm"
    mask_output, mask_bias = "vocab_projector", "vocab_projector.bias"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__({**config, "layer_norm_eps": 1e-12}, task, positions)  # It ignores any in its config.
