"""Embeddings, dense or sparse. A model without a pooling module gives a vector for each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Embedding, Text, expect, expect_all
from safeserve.core.options import EmbedOptions, EncoderOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.encoder.stages import normalized
from safeserve.engine.tasks.base import TRIAL, Task, TokenizedInput, find_prompt, in_one_window


class Embedder(Task[TokenizedInput[EmbedOptions]]):
    also = (task_names.SIMILARITY,)
    trial = (TRIAL, EmbedOptions())

    def __init__(self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder) -> None:
        self.encoder = encoder
        self.dimensions = self.encoder.size
        self.sentence, self._sparse = checkpoint.sentence, checkpoint.sparse

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> list[TokenizedInput[EmbedOptions] | RequestError]:
        options = expect(EmbedOptions, options)
        if (options.dimensions or 0) > self.dimensions:
            message = f"dimensions must be at most {self.dimensions:,}, the model's."
            raise RequestError(Kind.INVALID_PARAMETER, message, options.dimensions)
        return in_one_window(self.encoder, expect_all(str, texts), options, find_prompt(self.sentence, options))

    def finish(self, inputs: list[TokenizedInput[EmbedOptions]], vectors: list[list[NDArray[Any]]]) -> list[Embedding]:
        return [self._embedding(tokenized, vector) for tokenized, [vector] in zip(inputs, vectors, strict=True)]

    def _embedding(self, tokenized: TokenizedInput[EmbedOptions], vector: NDArray[Any]) -> Embedding:
        options, sentence, indices = tokenized.options, self.sentence, None
        if options.pooled or sentence:
            vector = vector.mean(axis=0)
        if sentence and self._sparse:
            indices = _active(vector, sentence.active_dimensions)
            vector = vector[indices]
        else:
            vector = vector[..., : options.dimensions or (sentence.dimensions if sentence else None)]
        if options.normalize:
            vector = normalized(vector)
        similarity = sentence.similarity if sentence else "cosine"
        return Embedding(vector, tokenized.truncated, tokenized.tokens, similarity, indices)


def _active(vector: NDArray[Any], most: int | None) -> NDArray[Any]:
    """The places of the largest values that are not zero, in ascending order."""
    indices = np.flatnonzero(vector)
    return np.sort(indices[np.argsort(-np.abs(vector[indices]), kind="stable")[:most]])
