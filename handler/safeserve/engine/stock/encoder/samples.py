"""The stock encoder's answers, which every probe compares with. They are taken while it is still in float32."""

from typing import Any

import numpy as np
import torch

from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions
from safeserve.engine import probing
from safeserve.engine.encoder.probe import SHORT, EncoderSample
from safeserve.engine.stock.encoder.network import NetworkEncoder
from safeserve.engine.tasks.base import Task
from safeserve.engine.tokens.tokenizer import Encoding

_WIDEST = 8192  # Of a vector for each token that is larger, as a vocabulary is, only two are kept.


def take_sample(task: Task[Any], length: int, seed: int) -> EncoderSample:
    """Of a made-up text with this many tokens."""
    encoder = task.encoder
    assert isinstance(encoder, NetworkEncoder)
    text = probing.text(length + 1, length * probing.ROUNDS + seed)
    paired = task.pairs and length % 2 and length > SHORT[0]  # so that the second token type is proven too
    given: Text = (probing.text(2, seed), text) if paired else text
    [tokens] = encoder.tokenizer([given], EncoderOptions(max_tokens=max(length, encoder.tokenizer.min_tokens)))
    if isinstance(tokens, RequestError):
        raise FatalError(f"The tokenizer does not fit the model: an ordinary text {tokens.message}")
    return _answered(encoder, given, tokens)


def _answered(encoder: NetworkEncoder, text: Text, tokens: Encoding) -> EncoderSample:
    types = (tokens.types or [0] * len(tokens.ids)) if encoder.takes_types else None
    inputs = {"input_ids": tokens.ids, "attention_mask": [1] * len(tokens.ids), "token_type_ids": types}
    device = next(encoder.model.parameters()).device
    with torch.no_grad():
        vectors = encoder.stock_vectors(
            {name: torch.tensor([row], device=device) for name, row in inputs.items() if row}
        )
    if encoder.per_token and vectors.shape[1] > _WIDEST:
        picks = sorted({len(vectors) // 2, len(vectors) - 1})
        tokens, vectors = tokens._replace(picks=picks), vectors[picks]
    if not np.isfinite(vectors).all():
        raise FatalError("The model's output is not finite for an ordinary text. Its weights probably hold NaN.")
    return EncoderSample(text, tokens, vectors)
