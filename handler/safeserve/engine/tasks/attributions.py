"""Each word's effect on a score, found by leaving the word out. That takes forward passes only, so any mode can."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from safeserve.core import words
from safeserve.core.errors import RequestError
from safeserve.core.jobs import Attribution
from safeserve.core.options import ClassifyOptions
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.base import TokenizedInput
from safeserve.engine.tokens.tokenizer import Encoding


@dataclass(frozen=True)
class ExplainedInput(TokenizedInput[ClassifyOptions]):
    """The first window is the whole text, and each of the others lacks one word."""

    text: str
    spans: list[tuple[int, int]]

    def attributions(self, scores: NDArray[Any]) -> list[Attribution]:
        """From one label's score in each window."""
        return [
            Attribution(word=self.text[start:end], start=start, end=end, score=round(float(scores[0] - score), 7))
            for (start, end), score in zip(self.spans, scores[1:], strict=True)
        ]


def shifted(by_label: dict[str, list[Attribution]], offset: int) -> dict[str, list[Attribution]]:
    """A piece's, with their places in the whole text."""
    return {
        label: [{**word, "start": word["start"] + offset, "end": word["end"] + offset} for word in words]
        for label, words in by_label.items()
    }


def with_each_word_left_out(
    encoder: Encoder, texts: Sequence[str], options: ClassifyOptions, prompt: str
) -> list[ExplainedInput | RequestError]:
    inputs: list[ExplainedInput | RequestError] = []
    for text in texts:
        spans = list(words.spans(text))
        # Some tokenizers give no token at all for an empty text.
        shorter = [words.without(text, start, end) or " " for start, end in spans]
        found = encoder.tokenize([text, *shorter], options, prompt)
        windows = [each for each in found if isinstance(each, Encoding)]
        errors = (each for each in found if isinstance(each, RequestError))
        inputs.append(next(errors, None) or ExplainedInput(options, windows, text, spans))
    return inputs
