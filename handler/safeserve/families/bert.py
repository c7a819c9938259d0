"""BERT. A family that computes in the same way is a subclass, with its own names for the weights."""

from typing import ClassVar

from safeserve.core.task_names import CLASSIFICATION, FILL_MASK, QUESTION_ANSWERING
from safeserve.families.family import Config, Family, Floats, Implemented, Saved, Weights
from safeserve.families.operations import Activation, Array, Operations, Tokens


class Bert(Family):
    prefix = "bert."
    implemented: ClassVar[Implemented] = Family.implemented | {
        "hidden_act": ("gelu", "gelu_python"),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
    }
    has_types = True

    layer_list = "encoder.layer"
    query_key_value = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output, attention_norm = "attention.output.dense", "attention.output.LayerNorm"
    up, down, output_norm = "intermediate.dense", "output.dense", "output.LayerNorm"

    classifier_hidden, classifier_output = "pooler.dense", "classifier"
    classifier_activation: Activation = "tanh"
    mask_hidden, mask_norm = "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
    mask_output, mask_bias = "cls.predictions.decoder", "cls.predictions.bias"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.epsilon: float = config["layer_norm_eps"]

    def weights(self, saved: Saved) -> Weights:
        words = saved["embeddings.word_embeddings.weight"]
        yield "words", words
        yield "positions", saved["embeddings.position_embeddings.weight"]
        if self.has_types:
            yield "types", saved["embeddings.token_type_embeddings.weight"]
        yield "embedding_norm", saved.layer_norm("embeddings.LayerNorm")
        for layer in range(self.layers):
            own = f"{self.layer_list}.{layer}"
            yield f"{layer}.query_key_value", saved.linear(*(f"{own}.{part}" for part in self.query_key_value))
            yield f"{layer}.attention_output", saved.linear(f"{own}.{self.attention_output}")
            yield f"{layer}.attention_norm", saved.layer_norm(f"{own}.{self.attention_norm}")
            yield f"{layer}.up", saved.linear(f"{own}.{self.up}")
            yield f"{layer}.down", saved.linear(f"{own}.{self.down}")
            yield f"{layer}.output_norm", saved.layer_norm(f"{own}.{self.output_norm}")
        yield from self._head_weights(saved, words)

    def _head_weights(self, saved: Saved, words: Floats) -> Weights:
        if self.task == CLASSIFICATION:
            yield "head.hidden", saved.linear(self.classifier_hidden)
            yield "head.output", saved.linear(self.classifier_output)
        elif self.task == FILL_MASK:
            yield "head.hidden", saved.linear(self.mask_hidden)
            yield "head.norm", saved.layer_norm(self.mask_norm)
            output = saved.tied_linear(self.mask_output, words)
            has_own_bias = f"{self.mask_output}.bias" in saved
            yield "head.output", output if has_own_bias else output._replace(bias=saved[self.mask_bias])
        elif self.task:
            yield "head.output", saved.linear("qa_outputs" if self.task == QUESTION_ANSWERING else "classifier")

    def embed(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        words = ops.look_up("words", tokens.ids)
        if self.has_types:
            words = ops.add(words, ops.look_up("types", tokens.types))
        return ops.layer_norm(words, "embedding_norm", self.epsilon, plus=ops.look_up("positions", tokens.positions))

    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        states = self.embed(ops, tokens)
        for layer in range(self.layers):
            query, key, value = ops.thirds(ops.linear(states, f"{layer}.query_key_value"))
            attended = ops.attention(query, key, value, tokens.texts, self.attention, layer)
            if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
            attended = ops.linear(attended, f"{layer}.attention_output")
            states = ops.layer_norm(attended, f"{layer}.attention_norm", self.epsilon, plus=states)
            mixed = ops.linear(ops.linear(states, f"{layer}.up", "gelu"), f"{layer}.down")
            states = ops.layer_norm(mixed, f"{layer}.output_norm", self.epsilon, plus=states)
        return states

    def head(self, ops: Operations[Array], states: Array) -> Array:
        if self.task == CLASSIFICATION:
            states = ops.linear(states, "head.hidden", self.classifier_activation)
        elif self.task == FILL_MASK:
            states = ops.layer_norm(ops.linear(states, "head.hidden", "gelu"), "head.norm", self.epsilon)
        return ops.linear(states, "head.output") if self.task else states
