"""The forward pass of GPT-2 and of the Llama family, on the new tokens of several sequences that lie end to end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safeserve.engine.native.network import Indices, Operations

# Takes a layer's queries, keys and values, and its number. It rotates them, and writes to the KV cache and reads it.
Attend = Callable[[Any, Any, Any, int], Any]


@dataclass(frozen=True)
class Decoder:
    operations: Operations[Any]
    layers: int
    is_gpt2: bool
    normed_head_size: int | None  # Qwen3 norms each head's query and key.

    def __call__(
        self, ids: Indices, positions: Indices, attend: Attend, wanted: Indices | None, after_layer: Callable[[], None]
    ) -> Any:
        """The logits of the wanted tokens, or of all."""
        ops = self.operations
        states = ops.look_up("words", ids)
        if self.is_gpt2:
            states += ops.look_up("positions", positions)
        for layer in range(self.layers):
            attended = attend(*self._project(ops.norm(states, f"{layer}.attention_norm"), layer), layer)
            if layer == self.layers - 1 and wanted is not None:  # From here on, no token affects another.
                attended, states = ops.take(attended, wanted), ops.take(states, wanted)
            states += ops.linear(attended, f"{layer}.attention_output")
            states += ops.linear(self._expand(ops.norm(states, f"{layer}.mlp_norm"), layer), f"{layer}.down")
            after_layer()
        return ops.linear(ops.norm(states, "final_norm"), "output")

    def _project(self, normed: Any, layer: int) -> tuple[Any, Any, Any]:
        ops = self.operations
        if self.is_gpt2:
            joined, size = ops.linear(normed, f"{layer}.query_key_value"), normed.shape[1]
            return joined[:, :size], joined[:, size : 2 * size], joined[:, 2 * size :]
        query, key = ops.linear(normed, f"{layer}.query"), ops.linear(normed, f"{layer}.key")
        if size := self.normed_head_size:
            query = ops.norm(query.reshape(-1, size), f"{layer}.query_norm").reshape(query.shape)
            key = ops.norm(key.reshape(-1, size), f"{layer}.key_norm").reshape(key.shape)
        return query, key, ops.linear(normed, f"{layer}.value")

    def _expand(self, normed: Any, layer: int) -> Any:
        ops = self.operations
        up = ops.linear(normed, f"{layer}.up")
        if self.is_gpt2:
            return ops.activate(up, "gelu_tanh")
        return ops.activate(ops.linear(normed, f"{layer}.gate"), "silu", up)
