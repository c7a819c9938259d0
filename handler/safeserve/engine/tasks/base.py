"""What the engine needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from safeserve.core.breaks import Span
from safeserve.core.errors import RequestError
from safeserve.core.jobs import Embedding, LabelScores, Prediction, Text
from safeserve.core.options import EncoderOptions
from safeserve.core.prompts import Prompts
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tokens.tokenizer import Encoding

TRIAL = "Is the model ready?"

OptionsT = TypeVar("OptionsT", bound=EncoderOptions, covariant=True)
GivenT = TypeVar("GivenT", bound=EncoderOptions)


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


class Task(ABC, Generic[InputT]):
    """An input becomes windows of tokens, each window becomes vectors, and the vectors become a prediction."""

    encoder: Encoder
    prompts = Prompts()
    labels: Sequence[str] = ()
    dimensions = 0  # of an embedding
    also: Sequence[str] = ()  # the other tasks that it answers
    pairs = False
    smooth = True  # a small error in a vector stays a small error in the scores, so precision may be lowered
    trial: tuple[Text, EncoderOptions]  # a request that it can answer

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any] | None:
        """What one window's vectors mean to a caller, for the probe to compare."""
        return None

    @abstractmethod
    def tokenize(self, texts: Sequence[Text], options: EncoderOptions) -> Sequence[InputT | RequestError]:
        """A text that cannot be used gets an error in its place. A fault of the options is raised."""

    @abstractmethod
    def finish(self, inputs: list[InputT], vectors: list[list[NDArray[Any]]]) -> Sequence[Prediction]:
        """`vectors` has an array for each window of each input."""

    def merge(
        self, pieces: Sequence[Prediction], spans: Sequence[Span], options: EncoderOptions
    ) -> LabelScores | Embedding:
        """One answer from those for a text's pieces. Only the tasks that take the parameter `split` are asked."""
        raise NotImplementedError


def in_one_window(
    encoder: Encoder, texts: Sequence[Text], options: GivenT, prompt: str = ""
) -> list[TokenizedInput[GivenT] | RequestError]:
    """For a task that truncates a long text, rather than covering it with several windows."""
    encodings = encoder.tokenize(texts, options, prompt)
    return [each if isinstance(each, RequestError) else TokenizedInput(options, [each]) for each in encodings]


def merge_scores(
    values: NDArray[Any], spans: Sequence[Span], options: EncoderOptions
) -> tuple[NDArray[Any], list[Span] | None]:
    """From [pieces, labels]: each label's score, and the piece that gave it. A mean has no such piece."""
    if options.merge == "mean":
        return values.mean(axis=0), None
    return values.max(axis=0), [spans[piece] for piece in values.argmax(axis=0)]


def softmax(logits: NDArray[Any], axis: int = -1) -> NDArray[Any]:
    shifted = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return shifted / shifted.sum(axis=axis, keepdims=True)


def round_score(score: Any) -> float:
    """Seven digits are all that float32 holds."""
    return float(f"{score:.7g}")
