"""A cross-encoder's relevance for a pair of texts."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Prediction, Ranking, Text
from safeserve.models.tokenizer import Tokenizer
from safeserve.tasks.base import Reading, plain, sigmoid, softmax


class Ranker:
    """Of two labels, the second means relevant."""

    def __init__(self, prepare: Tokenizer, checkpoint: Checkpoint) -> None:
        self._prepare = prepare
        config, count = checkpoint.config, len(checkpoint.labels or ())
        self.unfit = f"Ranking needs a model with one label or two, and this one has {count}." if count > 2 else None
        activation = (
            read_config(checkpoint.root / "config_sentence_transformers.json", {}).get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        self._raw = str(activation).endswith("Identity") if activation else count > 1

    def read(self, pairs: Sequence[Text], options: Ranking) -> list[Reading | RequestError]:
        if self.unfit:
            raise RequestError(Kind.NOT_SUPPORTED, self.unfit)
        found = zip(pairs, self._prepare(pairs, options), strict=True)
        return [each if isinstance(each, RequestError) else Reading(pair, options, [each]) for pair, each in found]

    def answer(self, reading: Reading, logits: NDArray[Any]) -> Prediction:
        raw = self._raw if reading.options.raw_scores is None else reading.options.raw_scores
        values = logits if raw else sigmoid(logits) if logits.size == 1 else softmax(logits)
        return Prediction([("score", plain(values[0, -1]))], reading.truncated)
