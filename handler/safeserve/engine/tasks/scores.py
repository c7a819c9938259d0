"""From a score for every label to the decision that a caller asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.calibration import parameters_of
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.breaks import Span
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import LabelScores, Text, expect, expect_all
from safeserve.core.options import ClassifyOptions, EncoderOptions
from safeserve.core.scoring import CALIBRATED, MULTI_LABEL, RAW, SINGLE_LABEL, with_temperature
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.attributions import ExplainedInput, shifted, with_each_word_left_out
from safeserve.engine.tasks.base import Task, TokenizedInput, in_one_window, merge_scores, round_score

SCORING = {"softmax": SINGLE_LABEL, "sigmoid": MULTI_LABEL, "none": RAW}  # by the function on the logits


class Scores(NamedTuple):
    values: NDArray[Any]  # [texts, labels]
    best: NDArray[Any]  # [texts]: the model's own pick, which is not always its highest score
    predicted: NDArray[Any] | None = None  # [texts, outputs]: what a head with several outputs predicts for each


class Labeller:
    """What all classifiers do alike: the temperature, the threshold, attributions, and merging pieces."""

    def __init__(
        self,
        encoder: Encoder,
        labels: Sequence[str],
        scoring: str,
        checkpoint: Checkpoint,
        settings: Settings,
        outputs: Sequence[tuple[int, Any]] = (),
    ) -> None:
        """For a head with several outputs, `outputs` has the output and the class that each label stands for."""
        self._encoder, self._labels, self.scoring, self._outputs = encoder, labels, scoring, outputs
        self._prompts = checkpoint.prompts
        self._calibration = calibration = checkpoint.calibration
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
        options = expect(ClassifyOptions, text.options)
        if options.is_piece:  # Every score, in the model's order. The temperature and the threshold follow the merge.
            answer = LabelScores(list(zip(self._labels, map(round_score, values[0]), strict=True)), False, labels)
        else:
            values = self.calibrated(values) if self._is_calibrated(options) else values
            answer = self._decision(values[0], best, labels, options)
        explained = (
            {self._labels[best]: text.attributions(values[:, best])} if isinstance(text, ExplainedInput) else None
        )
        return answer._replace(truncated=text.truncated, attributions=explained, best=best)

    def merge(self, pieces: Sequence[LabelScores], spans: Sequence[Span], options: ClassifyOptions) -> LabelScores:
        values = np.array([[score for _, score in piece.scores] for piece in pieces])
        merged, deciding = merge_scores(values, spans, options)
        surest = max(range(len(pieces)), key=lambda place: values[place, pieces[place].best])
        best = pieces[surest].best if deciding or len(pieces) == 1 else int(merged.argmax())
        labels = self._merged_labels(pieces, merged, options)
        merged = self.calibrated(merged) if self._is_calibrated(options) else merged
        answer = self._decision(merged, best, labels, options, deciding)
        if not (explained := pieces[surest].attributions):
            return answer
        return answer._replace(attributions=shifted(explained, spans[surest][0]))

    def _merged_labels(
        self, pieces: Sequence[LabelScores], merged: NDArray[Any], options: ClassifyOptions
    ) -> list[Any] | None:
        if pieces[0].labels is None or len(pieces) == 1:
            return pieces[0].labels
        if self._outputs:
            by_score = [self._outputs[column] for column in np.argsort(merged, kind="stable")]
            return [
                value for _, value in sorted(dict(by_score).items())
            ]  # Each output's highest comes last, and stays.
        if options.merge == "mean":
            return [label for label, score in zip(self._labels, merged, strict=True) if score >= 0.5]
        return [label for label in self._labels if any(label in (piece.labels or ()) for piece in pieces)]

    def _decision(
        self,
        scores: NDArray[Any],
        best: int,
        labels: list[Any] | None,
        options: ClassifyOptions,
        spans: list[Span] | None = None,
    ) -> LabelScores:
        order, unsure = _order(scores, best, options), None
        if (threshold := self._threshold(options)) is not None:
            unsure = round_score(scores[best]) < threshold  # as rounded, so that a caller who compares them agrees
            if self._scoring(options) == MULTI_LABEL:
                scored = zip(self._labels, scores, strict=True)
                labels = [label for label, score in scored if round_score(score) >= threshold]
        shown = [(self._labels[column], round_score(scores[column])) for column in order]
        deciding = spans and [spans[column] for column in order]
        return LabelScores(shown, False, labels, unsure, spans=deciding, uncalibrated=self._is_off_calibration(options))

    def _scoring(self, options: ClassifyOptions) -> str:
        return SCORING[options.function] if options.function else self.scoring

    def _is_off_calibration(self, options: ClassifyOptions) -> bool:
        fitted = self._calibration
        return fitted is not None and not fitted.holds_under(parameters_of(options, self._prompts))

    def _is_calibrated(self, options: ClassifyOptions) -> bool:
        """A calibration holds only for the scores that it was fitted on."""
        return self._scoring(options) == self.scoring and not self._is_off_calibration(options)

    def _threshold(self, options: ClassifyOptions) -> float | None:
        if options.threshold is not None or self._scoring(options) == RAW:
            return options.threshold
        return self.threshold if self._is_calibrated(options) else self._set_threshold


class Classifier(Task[TokenizedInput[EncoderOptions]]):
    labeller: Labeller


def _order(values: NDArray[Any], best: int, options: ClassifyOptions) -> list[int]:
    if not options.ranked:
        return list(range(len(values)))[: options.top_k]
    if options.top_k == 1:
        return [best]
    others = (column for column in np.argsort(-values, kind="stable").tolist() if column != best)
    return [best, *others][: options.top_k]
