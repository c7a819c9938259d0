"""Sequence classifiers and cross-encoders, of texts and of pairs. They also rank, and classify zero-shot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import LabelScores, Text, expect, expect_all
from safeserve.core.options import ClassifyOptions, EncoderOptions, RankOptions, ZeroShotOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.activations import sigmoid
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.base import TRIAL, TokenizedInput, find_prompt, softmax
from safeserve.engine.tasks.ranking import Ranker
from safeserve.engine.tasks.scores import SCORING, Classifier, Labeller
from safeserve.engine.tasks.zero_shot import ZeroShot


class SequenceClassification(Classifier):
    pairs = True
    trial = ((TRIAL, "It is."), ClassifyOptions())

    def __init__(self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder) -> None:
        self.encoder, self.sentence = encoder, checkpoint.sentence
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

    def probabilities(self, vectors: NDArray[Any], function: str | None = None) -> NDArray[Any]:
        function = function or self._function
        if function == "none":
            return vectors
        values = softmax(vectors) if function == "softmax" else sigmoid(vectors)
        return self.labeller.calibrated(values) if function == self._function else values

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> Sequence[TokenizedInput[EncoderOptions] | RequestError]:
        prompt = find_prompt(self.sentence, options)
        if isinstance(options, ZeroShotOptions):
            return self._zero_shot.tokenize(expect_all(str, texts), options, prompt)
        if isinstance(options, ClassifyOptions):
            return self.labeller.tokenize(texts, options, prompt)
        return self._ranker.tokenize(texts, expect(RankOptions, options), prompt)

    def finish(
        self, inputs: list[TokenizedInput[EncoderOptions]], vectors: list[list[NDArray[Any]]]
    ) -> list[LabelScores]:
        return [self._predict(tokenized, np.concatenate(each)) for tokenized, each in zip(inputs, vectors, strict=True)]

    def _predict(self, tokenized: TokenizedInput[EncoderOptions], logits: NDArray[Any]) -> LabelScores:
        options, truncated = tokenized.options, tokenized.truncated
        if isinstance(options, ZeroShotOptions):
            return self._zero_shot.decide(logits, options, truncated)
        if isinstance(options, RankOptions):
            return LabelScores([("score", self._ranker.score(logits, options))], truncated)
        values = self.probabilities(logits, expect(ClassifyOptions, options).function)
        return self.labeller.decide(tokenized, values, int(logits[0].argmax()))
