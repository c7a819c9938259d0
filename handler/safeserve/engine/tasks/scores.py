"""From a score for every label to the decision that a caller asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import LabelScores, Text, expect, expect_all
from safeserve.core.options import ClassifyOptions, EncoderOptions
from safeserve.core.scoring import CALIBRATED, MULTI_LABEL, RAW, SINGLE_LABEL, with_temperature
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.attributions import ExplainedInput, with_each_word_left_out
from safeserve.engine.tasks.base import Task, TokenizedInput, in_one_window, round_score

SCORING = {"softmax": SINGLE_LABEL, "sigmoid": MULTI_LABEL, "none": RAW}  # by the function on the logits


class Scores(NamedTuple):
    values: NDArray[Any]  # [texts, labels]
    best: NDArray[Any]  # [texts]: the model's own pick, which is not always its highest score
    predicted: NDArray[Any] | None = None  # [texts, outputs]: what a head with several outputs predicts for each


class Labeller:
    """What all classifiers do alike: the temperature, the threshold and attributions."""

    def __init__(
        self, encoder: Encoder, labels: Sequence[str], scoring: str, checkpoint: Checkpoint, settings: Settings
    ) -> None:
        self._encoder, self._labels, self.scoring = encoder, labels, scoring
        calibration = checkpoint.calibration
        if calibration and scoring not in CALIBRATED:
            raise FatalError(f"{checkpoint.root} has a calibration.json, which cannot apply to {scoring} scores.")
        self.temperature = calibration.temperature if calibration else None
        self._set_threshold = self.threshold = settings.threshold
        if calibration and self.threshold is None:
            self.threshold = calibration.threshold
        if scoring == RAW and self.threshold is not None:
            encoder.warnings.append("threshold is not applied, because this model's scores are not probabilities.")
            self.threshold = None

    def calibrated(self, values: NDArray[Any]) -> NDArray[Any]:
        return with_temperature(values, self.temperature, self.scoring) if self.temperature else values

    def tokenize(
        self, texts: Sequence[Text], options: ClassifyOptions, prompt: str
    ) -> Sequence[TokenizedInput[ClassifyOptions] | RequestError]:
        if options.threshold is not None and self._scoring(options) == RAW:
            raise RequestError(Kind.INVALID_PARAMETER, "threshold is for probabilities, and these scores are raw.")
        if options.attributions:
            return with_each_word_left_out(self._encoder, expect_all(str, texts), options, prompt)
        return in_one_window(self._encoder, texts, options, prompt)

    def decide(
        self, text: TokenizedInput[EncoderOptions], values: NDArray[Any], best: int, labels: list[Any] | None = None
    ) -> LabelScores:
        """`values` is [windows, labels]. `labels` is what a head with several outputs predicts by itself."""
        if not np.isfinite(values).all():
            raise FloatingPointError("the model's scores are not finite")
        options, whole = expect(ClassifyOptions, text.options), values[0]
        shown = [(self._labels[column], round_score(whole[column])) for column in _order(whole, best, options)]
        unsure = attributions = None
        if (threshold := self._threshold(options)) is not None:
            unsure = round_score(whole[best]) < threshold  # as rounded, so that a caller who compares them agrees
            if self._scoring(options) == MULTI_LABEL:
                scored = zip(self._labels, whole, strict=True)
                labels = [label for label, score in scored if round_score(score) >= threshold]
        if isinstance(text, ExplainedInput):
            attributions = {self._labels[best]: text.attributions(values[:, best])}
        return LabelScores(shown, text.truncated, labels, unsure, attributions)

    def _scoring(self, options: ClassifyOptions) -> str:
        return SCORING[options.function] if options.function else self.scoring

    def _threshold(self, options: ClassifyOptions) -> float | None:
        """The calibration's holds only for the scores that it was fitted on."""
        if options.threshold is not None or (scoring := self._scoring(options)) == RAW:
            return options.threshold
        return self.threshold if scoring == self.scoring else self._set_threshold


class Classifier(Task[TokenizedInput[EncoderOptions]]):
    labeller: Labeller


def _order(values: NDArray[Any], best: int, options: ClassifyOptions) -> list[int]:
    if not options.ranked:
        return list(range(len(values)))[: options.top_k]
    if options.top_k == 1:
        return [best]
    others = (column for column in np.argsort(-values, kind="stable").tolist() if column != best)
    return [best, *others][: options.top_k]
