"""The reference's answers to made-up texts, which every probe of an encoder compares with."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions
from safeserve.engine import probing
from safeserve.engine.encoder.base import TokenizingEncoder
from safeserve.engine.encoder.probe import SHORT, EncoderSample
from safeserve.engine.tasks.base import Task
from safeserve.engine.tokens.tokenizer import Encoding
from safeserve.families.family import Family

_PAST_WINDOW = 64  # tokens
_WIDEST = 8192  # Of a vector for each token that is larger, as a vocabulary is, only two are kept.


def take_sample(task: Task[Any], answer: Callable[[Encoding], NDArray[Any]], length: int, seed: int) -> EncoderSample:
    """Of a made-up text with this many tokens."""
    encoder = task.encoder
    assert isinstance(encoder, TokenizingEncoder)
    text = probing.text(length + 1, length * probing.ROUNDS + seed)
    paired = task.pairs and length % 2 and length > SHORT[0]  # so that the second token type is proven too
    given: Text = (probing.text(2, seed), text) if paired else text
    [tokens] = encoder.tokenizer([given], EncoderOptions(max_tokens=max(length, encoder.tokenizer.min_tokens)))
    if isinstance(tokens, RequestError):
        raise FatalError(f"The tokenizer does not fit the model: an ordinary text {tokens.message}")
    vectors = answer(tokens)
    if encoder.per_token and vectors.shape[1] > _WIDEST:
        picks = sorted({len(vectors) // 2, len(vectors) - 1})
        tokens, vectors = tokens._replace(picks=picks), vectors[picks]
    if not np.isfinite(vectors).all():
        raise FatalError("The model's output is not finite for an ordinary text. Its weights probably hold NaN.")
    return EncoderSample(given, tokens, vectors)


def lengths_up_to(longest: int, others: list[int]) -> list[int]:
    """The short ones, and these."""
    return sorted({min(each, longest) for each in (0, *SHORT, *others)})


def length_past_window(family: Family, longest: int, max_tokens: int) -> int | None:
    """For one more sample, if a text can outgrow the family's sliding window, and the `longest` sample hardly does."""
    window = max(family.attention_in(layer).window or 0 for layer in range(family.layers))
    past = min(window + _PAST_WINDOW, max_tokens)
    return past if window < max_tokens and longest < past else None
