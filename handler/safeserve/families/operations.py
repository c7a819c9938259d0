"""All that a family may do with its arrays. NumPy, our kernels and torch each implement these operations."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

Array = TypeVar("Array")  # [tokens, size], or [tokens] for indices, of whatever kind the operations work on
Activation = Literal["gelu", "gelu_tanh", "silu", "relu", "tanh"]


class Attention(NamedTuple):
    """Scores are divided by the square root of `size`. A family with another scale folds it into its queries."""

    heads: int
    key_heads: int  # Heads that follow each other share one.
    size: int  # of a head
    causal: bool = False
    window: int | None = None  # A token sees only those that are fewer than so many places away.
    rotations: str | None = None  # a table [positions, size], with the cosines and then the sines
    # A distance is the query's position less the key's. These two tables go from -farthest to farthest.
    bias: str | None = None  # [heads, distances], which is added to the scores
    buckets: str | None = None  # [distances]: a row of `positions` for each
    # A table [2, heads, buckets, size]. A score gains the query times the first half, and the key times the second.
    positions: str | None = None


@dataclass(frozen=True)
class Tokens(Generic[Array]):
    """Those of several texts, end to end."""

    ids: Array
    positions: Array
    types: Array
    texts: object  # where each text lies, and its KV cache if it has one, in the form that `attention` takes
    wanted: Array | None = None  # the tokens whose output is used; None for all


class Operations(Protocol[Array]):
    """They hold the weights, by the names that the family's `weights` gave them."""

    def look_up(self, table: str, rows: Array) -> Array: ...
    def take(self, x: Array, tokens: Array) -> Array: ...

    def linear(self, x: Array, layer: str, activation: Activation | None = None, times: Array | None = None) -> Array:
        """A gate multiplies its activated output by `times`."""

    def thirds(self, x: Array) -> tuple[Array, Array, Array]:
        """The queries, the keys and the values, where one layer has made them side by side."""

    def add(self, x: Array, other: Array) -> Array:
        """It may overwrite `x`."""

    def with_neighbours(self, x: Array, positions: Array) -> Array:
        """Each token between the one before it and the one after, side by side. Outside its text there are zeros."""

    def layer_norm(self, x: Array, norm: str, epsilon: float, plus: Array | None = None) -> Array:
        """Of `x`, or of the sum. With `plus`, it may overwrite `x`."""

    def rms_norm(self, x: Array, norm: str, epsilon: float) -> Array:
        """A norm that is narrower than `x` is applied to each head."""

    def attention(self, query: Array, key: Array, value: Array, texts: object, options: Attention, layer: int) -> Array:
        """Each token sees only its own text. With a KV cache, it writes there, and also sees what is there."""
