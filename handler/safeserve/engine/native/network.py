"""The forward pass of BERT and its kin, on the tokens of several texts that lie end to end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from safeserve.core import task_names

Array = TypeVar("Array")  # [tokens, size], of whatever kind the operations work on
Indices = Any  # [tokens], of the same kind


class Operations(Protocol[Array]):
    """They hold the weights, by the names that weights.py gives them."""

    def look_up(self, table: str, rows: Indices) -> Array: ...
    def take(self, x: Array, tokens: Indices) -> Array: ...
    def linear(self, x: Array, layer: str, activation: str | None = None) -> Array: ...

    def add_and_norm(self, x: Array, others: list[Array], norm: str) -> Array:
        """LayerNorm of the sum. It may overwrite `x`."""

    def norm(self, x: Array, norm: str) -> Array:
        """LayerNorm, or RMSNorm if it has gains and no shifts."""

    def activate(self, x: Array, activation: str, times: Array | None = None) -> Array:
        """It may overwrite `x`."""

    def attention(self, query_key_value: Array, texts: Any, heads: int) -> Array:
        """Each token sees those of its own text, with a bias for their distance if the model has one."""


class Tokens(NamedTuple):
    ids: Indices
    positions: Indices
    types: Indices
    texts: Any  # where they lie, in the form that the operations' attention takes
    wanted: Indices | None  # the tokens whose output is used; None for all


@dataclass(frozen=True)
class Network(Generic[Array]):
    operations: Operations[Array]
    layers: int
    heads: int
    has_types: bool
    task: str | None  # that of its head, if it has one
    classifier_activation: str

    def __call__(self, tokens: Tokens, after_layer: Callable[[], None]) -> Array:
        """The states of the wanted tokens, or the head's logits for them."""
        return self.head(self.body(tokens, after_layer))

    def body(self, tokens: Tokens, after_layer: Callable[[], None]) -> Array:
        ops = self.operations
        embeddings = [ops.look_up("positions", tokens.positions)]
        if self.has_types:
            embeddings.append(ops.look_up("types", tokens.types))
        states = ops.add_and_norm(ops.look_up("words", tokens.ids), embeddings, "embedding_norm")

        for layer in range(self.layers):
            attended = ops.attention(ops.linear(states, f"{layer}.query_key_value"), tokens.texts, self.heads)
            if layer == self.layers - 1 and tokens.wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, tokens.wanted), ops.take(states, tokens.wanted)
            attended = ops.linear(attended, f"{layer}.attention_output")
            states = ops.add_and_norm(attended, [states], f"{layer}.attention_norm")
            expanded = ops.linear(states, f"{layer}.up", "gelu")
            states = ops.add_and_norm(ops.linear(expanded, f"{layer}.down"), [states], f"{layer}.output_norm")
            after_layer()
        return states

    def head(self, states: Array) -> Array:
        ops = self.operations

        if self.task == task_names.CLASSIFICATION:
            states = ops.linear(states, "head.hidden", self.classifier_activation)
        elif self.task == task_names.FILL_MASK:
            states = ops.add_and_norm(ops.linear(states, "head.hidden", "gelu"), [], "head.norm")
        return ops.linear(states, "head.output") if self.task else states
