"""Sequence classifiers and cross-encoders, of texts and of pairs. They also rank, and classify zero-shot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.breaks import Span
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import LabelScores, Prediction, Text, expect, expect_all
from safeserve.core.options import ClassifyOptions, EncoderOptions, RankOptions, ZeroShotOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.activations import Activation, identity, sigmoid
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.base import TRIAL, TokenizedInput, merge_scores, round_score, softmax
from safeserve.engine.tasks.ranking import Ranker
from safeserve.engine.tasks.scores import SCORING, Classifier, Labeller
from safeserve.engine.tasks.zero_shot import ZeroShot

_FUNCTIONS: dict[str, Activation] = {"softmax": softmax, "sigmoid": sigmoid, "none": identity}


class SequenceClassification(Classifier):
    pairs = True
    trial = ((TRIAL, "It is."), ClassifyOptions())

    def __init__(self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder) -> None:
        self.encoder, self.prompts = encoder, checkpoint.prompts
        count, names = encoder.size, {int(row): name for row, name in (encoder.config.get("id2label") or {}).items()}
        names = names if len(names) == count else {}
        self.labels = checkpoint.labels or [names.get(row, f"LABEL_{row}") for row in range(count)]
        problem = encoder.config.get("problem_type")
        if problem == "regression":
            self._function = "none"
        elif problem == "multi_label_classification" or count == 1:
            self._function = "sigmoid"
        else:
            self._function = "softmax"
        self.labeller = Labeller(encoder, self.labels, SCORING[self._function], checkpoint, settings)
        self._zero_shot = ZeroShot(self.encoder, self.labels, settings)
        self._ranker = Ranker(checkpoint, self.encoder)
        unfit = {task_names.ZERO_SHOT: self._zero_shot.unfit, task_names.RANKING: self._ranker.unfit}
        if reason := unfit.get(settings.task):
            raise FatalError(reason)
        self.also = [name for name, reason in unfit.items() if not reason]

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return self.labeller.calibrated(_FUNCTIONS[self._function](vectors))

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> Sequence[TokenizedInput[EncoderOptions] | RequestError]:
        prompt = self.prompts.find(options)
        if isinstance(options, ZeroShotOptions):
            return self._zero_shot.tokenize(expect_all(str, texts), options, prompt)
        if isinstance(options, ClassifyOptions):
            return self.labeller.tokenize(texts, options, prompt)
        return self._ranker.tokenize(texts, expect(RankOptions, options), prompt)

    def finish(
        self, inputs: list[TokenizedInput[EncoderOptions]], vectors: list[list[NDArray[Any]]]
    ) -> list[LabelScores]:
        return [self._predict(tokenized, np.concatenate(each)) for tokenized, each in zip(inputs, vectors, strict=True)]

    def merge(self, pieces: Sequence[Prediction], spans: Sequence[Span], options: EncoderOptions) -> LabelScores:
        found = expect_all(LabelScores, pieces)
        if isinstance(options, ZeroShotOptions):
            return self._zero_shot.merge(found, spans, options)
        if isinstance(options, RankOptions):
            [score], deciding = merge_scores(np.array([[each.scores[0][1]] for each in found]), spans, options)
            return LabelScores([("score", round_score(score))], False, spans=deciding)
        return self.labeller.merge(found, spans, expect(ClassifyOptions, options))

    def _predict(self, tokenized: TokenizedInput[EncoderOptions], logits: NDArray[Any]) -> LabelScores:
        options, truncated = tokenized.options, tokenized.truncated
        if isinstance(options, ZeroShotOptions):
            return self._zero_shot.decide(logits, options, truncated)
        if isinstance(options, RankOptions):
            return LabelScores([("score", self._ranker.score(logits, options))], truncated)
        values = _FUNCTIONS[expect(ClassifyOptions, options).function or self._function](logits)
        return self.labeller.decide(tokenized, values, int(logits[0].argmax()))
