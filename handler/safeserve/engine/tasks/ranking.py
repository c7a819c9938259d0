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
from safeserve.engine.encoder.base import Encoder, TokenizingEncoder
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
        if (most := options.max_tokens_per_doc) is None or most >= self._encoder.max_tokens:
            return in_one_window(self._encoder, pairs, options, prompt)
        shortened = [(pair[0], self._first_tokens(pair[1], most)) for pair in pairs]
        inputs = in_one_window(self._encoder, shortened, options, prompt)
        for pair, kept, tokenized in zip(pairs, shortened, inputs, strict=True):
            if kept != pair and not isinstance(tokenized, RequestError):
                tokenized.windows[0] = tokenized.windows[0]._replace(truncated=True)
        return inputs

    def _first_tokens(self, document: str, most: int) -> str:
        if not isinstance(self._encoder, TokenizingEncoder) or not self._encoder.tokenizer.stock.is_fast:
            message = "This model does not show where its tokens end. Send max_length in place of max_tokens_per_doc."
            raise RequestError(Kind.INVALID_PARAMETER, message)
        tokenizer = self._encoder.tokenizer
        encoded = tokenizer.stock([tokenizer.part(document, most, "right")], add_special_tokens=False, verbose=False)
        offsets = encoded.encodings[0].offsets
        return document[: offsets[most - 1][1]] if len(offsets) > most else document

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
