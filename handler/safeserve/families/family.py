"""What a family has to say: which configs it accepts, how its weights are named, and its forward pass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.families.operations import Activation, Array, Attention, Operations, Tokens

Config = Mapping[str, Any]
Floats = NDArray[np.float32]
Implemented = dict[str, tuple[object, ...]]
ACTIVATIONS: dict[str, Activation] = {  # by their names in a config
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "tanh": "tanh",
}
# Sizes, and keys that do not change an answer.
_EVERY_FAMILYS = re.compile(
    r"(vocab|hidden|intermediate)_size|num_hidden_layers|num_attention_heads|max_position_embeddings"
    r"|tie_word_embeddings|use_cache|\w+_token_id|\w*(dropout|pdrop)\w*|(initializer|summary)?_\w+"
)


class Linear(NamedTuple):
    weight: Floats  # [outputs, inputs]
    bias: Floats

    def halves(self) -> tuple["Linear", "Linear"]:
        """The two layers whose outputs it has side by side."""
        half = len(self.bias) // 2
        return Linear(self.weight[:half], self.bias[:half]), Linear(self.weight[half:], self.bias[half:])


# One at a time, so that a large model is never in memory twice.
Weights = Iterator[tuple[str, Linear | NDArray[Any]]]


class MissingWeight(KeyError):
    pass


class Saved:
    """A checkpoint's weights in float32, by their names without the body's prefix."""

    def __init__(self, arrays: Mapping[str, Floats], family: "Family") -> None:
        self._arrays, self._family, self._names = arrays, family, {}
        self.unread = set(arrays)
        for saved in arrays:
            name = saved.removeprefix(family.prefix)
            for pattern, replacement in family.renamed.items():
                name = re.sub(pattern, replacement, name)
            self._names[name] = saved

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Floats:
        if name not in self:
            raise MissingWeight(name)
        self.unread.discard(self._names[name])
        return self._arrays[self._names[name]]

    def with_rows(self, name: str, rows: int) -> Floats:
        if len(found := self[name]) != rows:
            raise MissingWeight(name)
        return found

    def linear(self, *layers: str) -> Linear:
        """Several layers that read the same input become one, with their outputs side by side."""
        weights = [self[f"{layer}.weight"] for layer in layers]
        biases = [self._bias(layer, len(weight)) for layer, weight in zip(layers, weights, strict=True)]
        return Linear(np.concatenate(weights) if len(layers) > 1 else weights[0], np.concatenate(biases))

    def tied_weight(self, layer: str, words: Floats) -> Floats:
        """Of a layer whose weight is left out of the file if it is the table of words."""
        tied = f"{layer}.weight" not in self and self._family.config.get("tie_word_embeddings", True)
        return words if tied else self[f"{layer}.weight"]

    def tied_linear(self, layer: str, words: Floats) -> Linear:
        return Linear(self.tied_weight(layer, words), self._bias(layer, len(words)))

    def layer_norm(self, norm: str) -> Floats:
        """[2, size]: the gains and the shifts."""
        if f"{norm}.gamma" in self:  # as in the first BERT checkpoints
            return np.stack([self[f"{norm}.gamma"], self[f"{norm}.beta"]])
        gains = self[f"{norm}.weight"]
        return np.stack([gains, self._bias(norm, len(gains))])

    def _bias(self, layer: str, size: int) -> Floats:
        return self.with_rows(f"{layer}.bias", size) if self._family.has_bias(layer) else np.zeros(size, np.float32)


def first_outside(config: Config, allowed: Implemented) -> str | None:
    """The first key that is set to none of its allowed values."""
    return next((key for key, values in allowed.items() if config.get(key) not in (None, *values)), None)


class Family(ABC):
    encodes: ClassVar[bool] = True
    generates: ClassVar[bool] = False
    magnifies_rounding: ClassVar[bool] = False  # in the state of a rare token, which a probe is likely to miss
    prefix: ClassVar[str]  # of the body's weights, in a model that has a head
    renamed: ClassVar[dict[str, str]] = {}  # patterns in other checkpoints' names, and what `weights` calls them
    # The keys of config.json that change how the model computes, with the values that are implemented.
    implemented: ClassVar[Implemented] = {
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "per_layer_config": ({},),
    }
    # The other keys of its config class, whose every value it follows. _EVERY_FAMILYS has the usual ones.
    followed: ClassVar[str] = ""
    classifies: Literal["first", "last", "mean"] = "first"  # the tokens whose states a classifier's head gets
    skipped_last: int | None = None  # the id of a token that does not count as the last

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        """`config` is transformers' own, with its defaults filled in. `task` is that of the head, if there is one.

        No text has more than so many `positions`.
        """
        self.config, self.task, self.positions = config, task, positions
        self.layers: int = config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        self.attention = Attention(heads, heads, config["hidden_size"] // heads)

    @classmethod
    def unimplemented_key(cls, config: Config) -> str | None:
        """Of config.json as it was saved. A key that is left out has its default, which is implemented."""
        return first_outside(config, cls.implemented)

    @classmethod
    def key_for_own_code(cls, config: Config) -> str | None:
        """One that changes how the checkpoint's own code computes, and that transformers' class ignores."""
        return None

    @classmethod
    def knows(cls, key: str) -> bool:
        """Whether a key of transformers' config class has been considered. A later version may add others."""
        return key in cls.implemented or key in cls.followed.split() or bool(_EVERY_FAMILYS.fullmatch(key))

    @classmethod
    def first_position(cls, config: Config) -> int:
        """The row of the position table that a text's first token takes."""
        return 0

    def has_bias(self, layer: str) -> bool:
        """Of a linear layer or a LayerNorm, by its saved name."""
        return True

    def attention_in(self, layer: int) -> Attention:
        return self.attention

    @abstractmethod
    def weights(self, saved: Saved) -> Weights:
        """Tables, norms and linear layers, with all constant work done. Layers named head.* are never quantized."""

    @abstractmethod
    def body(self, ops: Operations[Array], tokens: Tokens[Array]) -> Array:
        """The last states of the wanted tokens."""

    @abstractmethod
    def head(self, ops: Operations[Array], states: Array) -> Array:
        """Their logits, or the states themselves where there is no head."""
