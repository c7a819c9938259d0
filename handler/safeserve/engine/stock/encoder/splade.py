"""SPLADE: a masked language model's logits, pooled into one weight for each word of the vocabulary."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.layouts import SINGLE
from safeserve.core.settings import Settings
from safeserve.engine.encoder.batch import Batch
from safeserve.engine.stock.encoder.heads import TokenEncoder
from safeserve.engine.stock.encoder.network import to_host

_TOKENS_AT_ONCE = 128  # Each has logits as large as the vocabulary.


class SpladeEncoder(TokenEncoder):
    per_token = False

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        assert checkpoint.sentence
        pooling = checkpoint.sentence.modules[1].config
        self._sums = pooling.get("pooling_strategy") == "sum"
        self._second_logarithm = pooling.get("activation_function") == "log1p_relu"
        self.size = self.model.config.vocab_size

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        pooled = []
        for text in output.flatten(0, 1)[batch.picks].split(batch.counts.tolist()):
            parts = text.split(_TOKENS_AT_ONCE)
            pooled.append(self._pool(parts if layout == SINGLE else map(self.head, parts)))
        return to_host(torch.stack(pooled))

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> NDArray[Any]:
        return to_host(self._pool([self.model(**inputs, return_dict=True).logits[0]])[None])

    def _pool(self, parts: Iterable[torch.Tensor]) -> torch.Tensor:
        """One text's logits, in parts of [tokens, vocabulary], to [vocabulary]."""
        if self._sums:
            return torch.stack([self._weights(logits).sum(dim=0) for logits in parts]).sum(dim=0)
        # A larger logit never gives a smaller weight, so only the largest need one.
        return self._weights(torch.stack([logits.amax(dim=0) for logits in parts]).amax(dim=0))

    def _weights(self, logits: torch.Tensor) -> torch.Tensor:
        weights = logits.float().relu().log1p()
        return weights.log1p() if self._second_logarithm else weights
