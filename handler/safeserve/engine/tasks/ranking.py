"""A cross-encoder's relevance for a pair of texts."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import RankOptions
from safeserve.engine.encoder import activations
from safeserve.engine.encoder.activations import sigmoid
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.base import TokenizedInput, in_one_window, round_score, softmax


class Ranker:
    """Of two labels, the second means relevant."""

    def __init__(self, checkpoint: Checkpoint, encoder: Encoder) -> None:
        count = encoder.size
        self.unfit = f"Ranking needs a model with one label or two, and this one has {count}." if count > 2 else None
        self._encoder, self._activation = encoder, encoder.activation or _activation(checkpoint, encoder)

    def tokenize(
        self, pairs: Sequence[Text], options: RankOptions, prompt: str
    ) -> list[TokenizedInput[RankOptions] | RequestError]:
        if self.unfit:
            raise RequestError(Kind.NOT_SUPPORTED, self.unfit)
        return in_one_window(self._encoder, pairs, options, prompt)

    def score(self, logits: NDArray[Any], options: RankOptions) -> float:
        if options.raw_scores is None:
            logits = self._activation(logits)
        elif not options.raw_scores:
            logits = sigmoid(logits) if logits.size == 1 else softmax(logits)
        return round_score(logits[0, -1])


def _activation(checkpoint: Checkpoint, encoder: Encoder) -> activations.Activation:
    """The one that sentence-transformers' CrossEncoder would apply. Each of its versions saves it in another place."""
    config = checkpoint.config
    names = [
        checkpoint.sentence.activation if checkpoint.sentence else None,
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    ]
    for name in map(str, filter(None, names)):
        if not name.startswith("torch.nn.") and not checkpoint.trusted:
            encoder.warnings.append(
                f"The activation {name} is not applied to scores, unless you set trust_remote_code."
            )
            continue
        try:
            return activations.named(name)
        except (ImportError, AttributeError, TypeError) as error:
            raise FatalError(f"{checkpoint.root} names the activation {name}, which cannot be made: {error}.") from None
    return sigmoid if encoder.size == 1 else activations.identity
