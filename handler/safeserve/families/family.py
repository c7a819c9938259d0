"""What a family has to say: which configs it accepts, how its weights are named, and its forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.families.operations import Array, Attention, Operations, Tokens

Config = Mapping[str, Any]
Floats = NDArray[np.float32]
Implemented = dict[str, tuple[object, ...]]


class Linear(NamedTuple):
    weight: Floats  # [outputs, inputs]
    bias: Floats


Weights = Iterator[tuple[str, Linear | Floats]]  # one at a time, so that a large model is never in memory twice


class Saved:
    """A checkpoint's weights in float32, by their names without the body's prefix."""

    def __init__(self, arrays: Mapping[str, Floats], prefix: str) -> None:
        self._arrays = arrays
        self._names = {name.removeprefix(prefix): name for name in arrays}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Floats:
        return self._arrays[self._names[name]]

    def linear(self, *layers: str) -> Linear:
        """Several layers that read the same input become one, with their outputs side by side."""
        weights = [self[f"{layer}.weight"] for layer in layers]
        biases = [self._bias(layer, len(weight)) for layer, weight in zip(layers, weights, strict=True)]
        return Linear(np.concatenate(weights), np.concatenate(biases))

    def tied_linear(self, layer: str, words: Floats) -> Linear:
        """A layer whose weight is left out of the file if it is the table of words."""
        return self.linear(layer) if f"{layer}.weight" in self else Linear(words, self._bias(layer, len(words)))

    def layer_norm(self, norm: str) -> Floats:
        """[2, size]: the gains and the shifts."""
        if f"{norm}.gamma" in self:  # as in the first BERT checkpoints
            return np.stack([self[f"{norm}.gamma"], self[f"{norm}.beta"]])
        gains = self[f"{norm}.weight"]
        return np.stack([gains, self._bias(norm, len(gains))])

    def _bias(self, layer: str, size: int) -> Floats:
        return self[f"{layer}.bias"] if f"{layer}.bias" in self else np.zeros(size, np.float32)


class Family(ABC):
    generates: ClassVar[bool] = False
    prefix: ClassVar[str]  # of the body's weights, in a model that has a head
    # The keys of config.json that change how the model computes, with the values that are implemented.
    implemented: ClassVar[Implemented] = {
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "auto_map": ({},),
    }

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        """`config` is transformers' own, with its defaults filled in. `task` is that of the head, if there is one."""
        self.config, self.task, self.positions = config, task, positions
        self.layers: int = config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        self.attention = Attention(heads, heads, config["hidden_size"] // heads)

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        """Of config.json as it was saved. A key that is left out has its default, which is implemented."""
        stated = {key: value for key, value in config.items() if value is not None}
        return next(
            (key for key, values in cls.implemented.items() if key in stated and stated[key] not in values), None
        )

    @abstractmethod
    def weights(self, saved: Saved) -> Weights:
        """Tables, norms and linear layers, with all constant work done. Layers named head.* are never quantized."""

    @abstractmethod
    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        """The last states of the wanted tokens."""

    @abstractmethod
    def head(self, ops: Operations[Array], states: Array) -> Array:
        """Their logits, or the states themselves where there is no head."""

    def __call__(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        return self.head(ops, self.body(ops, tokens))
