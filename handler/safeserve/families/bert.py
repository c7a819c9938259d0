"""BERT. A family that computes in the same way is a subclass, with its own names for the weights."""

from typing import ClassVar

from safeserve.core.task_names import CLASSIFICATION, FILL_MASK, QUESTION_ANSWERING
from safeserve.families.family import Config, Family, Floats, Implemented, Linear, Saved, Weights
from safeserve.families.operations import Activation, Array, Operations, Tokens


class Bert(Family):
    prefix = "bert."
    implemented: ClassVar[Implemented] = Family.implemented | {
        "hidden_act": ("gelu", "gelu_python"),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
    }
    followed = "layer_norm_eps type_vocab_size"
    has_types = has_positions = True  # tables
    activation: Activation = "gelu"

    layer_list = "encoder.layer"
    query_key_value = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output, attention_norm = "attention.output.dense", "attention.output.LayerNorm"
    up, down, output_norm = "intermediate.dense", "output.dense", "output.LayerNorm"

    classifier_hidden, classifier_output = "pooler.dense", "classifier"
    classifier_activation: Activation = "tanh"
    mask_hidden, mask_norm = "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
    mask_output, mask_bias = "cls.predictions.decoder", "cls.predictions.bias"
    mask_activation: Activation = "gelu"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.epsilon: float = config["layer_norm_eps"]
        self.blocks = [f"{self.layer_list}.{layer}" for layer in range(self.layers)]  # the name of each one's weights

    def weights(self, saved: Saved) -> Weights:
        words = saved["embeddings.word_embeddings.weight"]
        yield "words", words
        if self.has_positions:
            yield "positions", saved["embeddings.position_embeddings.weight"]
        if self.has_types:
            yield "types", saved["embeddings.token_type_embeddings.weight"]
        yield "embedding_norm", saved.layer_norm("embeddings.LayerNorm")
        for own in dict.fromkeys(self.blocks):
            yield f"{own}.query_key_value", self.query_key_value_of(saved, own)
            yield f"{own}.attention_output", saved.linear(f"{own}.{self.attention_output}")
            yield f"{own}.attention_norm", saved.layer_norm(f"{own}.{self.attention_norm}")
            yield from self.mlp_weights(saved, own)
            yield f"{own}.output_norm", saved.layer_norm(f"{own}.{self.output_norm}")
        yield from self._head_weights(saved, words)

    def query_key_value_of(self, saved: Saved, own: str) -> Linear:
        return saved.linear(*(f"{own}.{part}" for part in self.query_key_value))

    def mlp_weights(self, saved: Saved, own: str) -> Weights:
        yield f"{own}.up", saved.linear(f"{own}.{self.up}")
        yield f"{own}.down", saved.linear(f"{own}.{self.down}")

    def _head_weights(self, saved: Saved, words: Floats) -> Weights:
        if self.task == CLASSIFICATION:
            yield "head.hidden", saved.linear(self.classifier_hidden)
            yield "head.output", saved.linear(self.classifier_output)
        elif self.task == FILL_MASK:
            yield "head.hidden", saved.linear(self.mask_hidden)
            yield "head.norm", saved.layer_norm(self.mask_norm)
            bias = f"{self.mask_output}.bias" if f"{self.mask_output}.bias" in saved else self.mask_bias
            yield "head.output", Linear(saved.tied_weight(self.mask_output, words), saved.with_rows(bias, len(words)))
        elif self.task:
            yield "head.output", saved.linear("qa_outputs" if self.task == QUESTION_ANSWERING else "classifier")

    def embed(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        words = ops.look_up("words", tokens.ids)
        if self.has_types:
            words = ops.add(words, ops.look_up("types", tokens.types))
        positions = ops.look_up("positions", tokens.positions) if self.has_positions else None
        return ops.layer_norm(words, "embedding_norm", self.epsilon, plus=positions)

    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        states = self.embed(ops, tokens)
        for layer in range(self.layers):
            states = self.block(ops, states, tokens, layer)
        return states

    def block(self, ops: Operations[Array], states: Array, tokens: Tokens[Array], layer: int) -> Array:
        own = self.blocks[layer]
        query, key, value = ops.thirds(ops.linear(states, f"{own}.query_key_value"))
        attended = ops.attention(query, key, value, tokens.texts, self.attention_in(layer), layer)
        if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
            attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
        attended = ops.linear(attended, f"{own}.attention_output")
        states = ops.layer_norm(attended, f"{own}.attention_norm", self.epsilon, plus=states)
        return ops.layer_norm(self.mlp(ops, states, own), f"{own}.output_norm", self.epsilon, plus=states)

    def mlp(self, ops: Operations[Array], states: Array, own: str) -> Array:
        return ops.linear(ops.linear(states, f"{own}.up", self.activation), f"{own}.down")

    def head(self, ops: Operations[Array], states: Array) -> Array:
        if self.task == CLASSIFICATION:
            states = ops.linear(states, "head.hidden", self.classifier_activation)
        elif self.task == FILL_MASK:
            states = ops.layer_norm(ops.linear(states, "head.hidden", self.mask_activation), "head.norm", self.epsilon)
        return ops.linear(states, "head.output") if self.task else states
