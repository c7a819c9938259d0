"""ELECTRA: BERT with other heads, and with embeddings that may have another size than its layers."""

from safeserve.families.bert import Bert
from safeserve.families.family import Config, Saved, Weights
from safeserve.families.operations import Array, Operations, Tokens


class Electra(Bert):
    prefix = "electra."
    followed = f"{Bert.followed} embedding_size"
    classifier_hidden, classifier_output = "classifier.dense", "classifier.out_proj"
    classifier_activation = "gelu"
    mask_hidden, mask_norm = "generator_predictions.dense", "generator_predictions.LayerNorm"
    mask_output, mask_bias = "generator_lm_head", "generator_lm_head.bias"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.projects: bool = config["embedding_size"] != config["hidden_size"]

    def weights(self, saved: Saved) -> Weights:
        yield from super().weights(saved)
        if self.projects:
            yield "projection", saved.linear("embeddings_project")

    def embed(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        states = super().embed(ops, tokens)
        return ops.linear(states, "projection") if self.projects else states
