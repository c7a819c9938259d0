"""What the engine needs from a task, and the tensors that it hands one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.errors import RequestError
from safeserve.core.jobs import Prediction, Text
from safeserve.core.options import EncoderOptions
from safeserve.models import compat
from safeserve.models.tokenizer import Encoding, Tokenizer

IDS, TYPES, POSITIONS, SEGMENTS = range(4)
TRIAL = "Is the model ready?"

OptionsT = TypeVar("OptionsT", bound=EncoderOptions, covariant=True)
GivenT = TypeVar("GivenT", bound=EncoderOptions)


class Batch(NamedTuple):
    """A place counts tokens with the rows laid end to end."""

    grid: torch.Tensor  # [4, rows, width]: ids, token types, positions, and the text's number from 1 (0: padding)
    starts: torch.Tensor  # [texts]: the place where each begins
    counts: torch.Tensor  # [texts]: how many of its tokens are picked
    picks: torch.Tensor  # the places of the picked tokens, text by text


@dataclass(frozen=True)
class TokenizedInput(Generic[OptionsT]):
    """One input, as the forward passes that it takes. A task that needs more for its answer adds fields to this."""

    options: OptionsT
    windows: list[Encoding]

    @property
    def truncated(self) -> bool:
        return any(window.truncated for window in self.windows)

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


InputT = TypeVar("InputT", bound=TokenizedInput[EncoderOptions])


class Network(torch.nn.Module):
    """The stock model as a function of one tensor. This is the part that gets compiled."""

    def __init__(self, model: Any, packed: bool, outputs: tuple[str, ...] = ("last_hidden_state",)) -> None:
        super().__init__()
        self.model = model
        self.packed = packed
        self.outputs = outputs
        arguments = inspect.signature(model.forward).parameters
        self.takes_types = "token_type_ids" in arguments
        # A decoder's classifier would look the types up among its words, and its tokenizer sends none.
        self.takes_types &= hasattr(model.config, "type_vocab_size") or model.config.model_type == "xlnet"
        self.fixed = {"return_dict": True} | ({"use_cache": False} if "use_cache" in arguments else {})
        self.dtype = model.dtype

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        segments = grid[SEGMENTS]
        inputs = {"token_type_ids": grid[TYPES]} if self.takes_types else {}
        if self.packed:
            inputs["position_ids"] = grid[POSITIONS]
            inputs["attention_mask"] = compat.block_mask(segments[:, :, None] == segments[:, None, :], self.dtype)
        else:
            inputs["attention_mask"] = (segments > 0).long()
        return joined(self.model(input_ids=grid[IDS], **self.fixed, **inputs), self.outputs)


def joined(output: Any, names: tuple[str, ...]) -> torch.Tensor:
    return getattr(output, names[0]) if len(names) == 1 else torch.stack([getattr(output, name) for name in names], -1)


class Task(ABC, Generic[InputT]):
    """An input becomes windows of tokens, each window becomes vectors, and the vectors become a prediction."""

    model: Any
    tokenizer: Tokenizer
    warnings: list[str]
    labels: Sequence[str] = ()
    dimensions = 0  # of an embedding
    also: Sequence[str] = ()  # the other tasks that it answers
    per_token = False  # a window gives a vector for each picked token, rather than one in all
    pairs = False
    smooth = True  # a small error in a vector stays a small error in the scores, so precision may be lowered
    trial: tuple[Text, EncoderOptions]  # a request that it can answer

    @abstractmethod
    def network(self, layout: str) -> Network: ...

    @abstractmethod
    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> torch.Tensor:
        """From the network's output to [texts, size], or to [picks, size]."""

    @abstractmethod
    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """The reference: [1, size] or [tokens, size] for one unpadded text, as the model's own library calls it."""

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any] | None:
        """What one window's vectors mean to a caller, for the probe to compare."""
        return None

    @abstractmethod
    def tokenize(self, texts: Sequence[Text], options: EncoderOptions) -> Sequence[InputT | RequestError]:
        """A text that cannot be used gets an error in its place. A fault of the options is raised."""

    @abstractmethod
    def finish(self, inputs: list[InputT], vectors: list[list[NDArray[Any]]]) -> Sequence[Prediction]:
        """`vectors` has an array for each window of each input."""


def in_one_window(
    tokenizer: Tokenizer, texts: Sequence[Text], options: GivenT
) -> list[TokenizedInput[GivenT] | RequestError]:
    """For a task that truncates a long text, rather than covering it with several windows."""
    encodings = tokenizer(texts, options)
    return [each if isinstance(each, RequestError) else TokenizedInput(options, [each]) for each in encodings]


def softmax(logits: NDArray[Any], axis: int = -1) -> NDArray[Any]:
    shifted = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return shifted / shifted.sum(axis=axis, keepdims=True)


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.exp(-np.logaddexp(0, -logits))


def round_score(score: Any) -> float:
    """Seven digits are all that float32 holds."""
    return float(f"{score:.7g}")
