"""A cross-encoder's relevance for a pair of texts."""

from typing import Any

from numpy.typing import NDArray

from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.options import RankOptions
from safeserve.tasks.base import round_score, sigmoid, softmax


class Ranker:
    """Of two labels, the second means relevant."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, count = checkpoint.config, len(checkpoint.labels or ())
        self.unfit = f"Ranking needs a model with one label or two, and this one has {count}." if count > 2 else None
        activation = (
            read_config(checkpoint.root / "config_sentence_transformers.json", {}).get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        self._raw = str(activation).endswith("Identity") if activation else count > 1

    def score(self, logits: NDArray[Any], options: RankOptions) -> float:
        raw = self._raw if options.raw_scores is None else options.raw_scores
        if not raw:
            logits = sigmoid(logits) if logits.size == 1 else softmax(logits)
        return round_score(logits[0, -1])
