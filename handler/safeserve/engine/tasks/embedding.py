"""Embeddings, dense or sparse. A model without a pooling module gives a vector for each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.breaks import Span
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Embedding, Prediction, Text, expect, expect_all
from safeserve.core.options import EmbedOptions, EncoderOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.encoder.stages import normalized
from safeserve.engine.tasks.base import TRIAL, Task, TokenizedInput, in_one_window


class Embedder(Task[TokenizedInput[EmbedOptions]]):
    also = (task_names.SIMILARITY,)
    trial = (TRIAL, EmbedOptions())

    def __init__(self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder) -> None:
        self.encoder = encoder
        self.dimensions = self.encoder.size
        self.prompts, self._sentence, self._sparse = checkpoint.prompts, checkpoint.sentence, checkpoint.sparse

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> list[TokenizedInput[EmbedOptions] | RequestError]:
        options = expect(EmbedOptions, options)
        if (options.dimensions or 0) > self.dimensions:
            message = f"dimensions must be at most {self.dimensions:,}, the model's."
            raise RequestError(Kind.INVALID_PARAMETER, message, options.dimensions)
        return in_one_window(self.encoder, expect_all(str, texts), options, self.prompts.find(options))

    def finish(self, inputs: list[TokenizedInput[EmbedOptions]], vectors: list[list[NDArray[Any]]]) -> list[Embedding]:
        return [self._embedding(tokenized, vector) for tokenized, [vector] in zip(inputs, vectors, strict=True)]

    def merge(self, pieces: Sequence[Prediction], spans: Sequence[Span], options: EncoderOptions) -> Embedding:
        found = expect_all(Embedding, pieces)
        vectors = np.zeros((len(found), self.dimensions), dtype=np.float32)
        for row, piece in zip(vectors, found, strict=True):
            row[slice(None) if piece.indices is None else piece.indices] = piece.vector
        vector = vectors.max(axis=0) if options.merge == "max" else vectors.mean(axis=0)
        if len(found) > 1 and self._sentence and self._sentence.modules[-1].kind == "Normalize":
            vector = normalized(vector)  # Its callers take a dot product for the cosine.
        return self._shaped(vector, expect(EmbedOptions, options), False, sum(piece.tokens for piece in found))

    def _embedding(self, tokenized: TokenizedInput[EmbedOptions], vector: NDArray[Any]) -> Embedding:
        options = tokenized.options
        if options.pooled or options.is_piece or self._sentence:
            vector = vector.mean(axis=0)
        if options.is_piece:  # It is cut and normalized after the merge.
            options = EmbedOptions(dimensions=self.dimensions)
        return self._shaped(vector, options, tokenized.truncated, tokenized.tokens)

    def _shaped(self, vector: NDArray[Any], options: EmbedOptions, truncated: bool, tokens: int) -> Embedding:
        sentence, indices = self._sentence, None
        if sentence and self._sparse:
            indices = _active(vector, sentence.active_dimensions)
            vector = vector[indices]
        else:
            vector = vector[..., : options.dimensions or (sentence.dimensions if sentence else None)]
        if options.normalize:
            vector = normalized(vector)
        return Embedding(vector, truncated, tokens, sentence.similarity if sentence else "cosine", indices)


def _active(vector: NDArray[Any], most: int | None) -> NDArray[Any]:
    """The places of the largest values that are not zero, in ascending order."""
    indices = np.flatnonzero(vector)
    return np.sort(indices[np.argsort(-np.abs(vector[indices]), kind="stable")[:most]])
