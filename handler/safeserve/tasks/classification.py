"""transformers' sequence classifiers, of texts and of pairs. They also rank, and classify zero-shot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import (
    LabelScores,
    Text,
    expect,
    expect_all,
)
from safeserve.core.layouts import PACKED, PADDED
from safeserve.core.options import ClassifyOptions, EncoderOptions, RankOptions, ZeroShotOptions
from safeserve.core.settings import Settings
from safeserve.tasks import scores
from safeserve.tasks.base import TRIAL, Batch, Network, TokenizedInput, in_one_window, sigmoid, softmax
from safeserve.tasks.ranking import Ranker
from safeserve.tasks.transformers_task import TransformersTask
from safeserve.tasks.zero_shot import ZeroShot


class SequenceClassification(TransformersTask[TokenizedInput[EncoderOptions]]):
    pairs = True
    trial = (TRIAL, ClassifyOptions())

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        config = self.model.config
        if config.problem_type == "regression":
            self._function = "none"
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            self._function = "sigmoid"
        else:
            self._function = "softmax"
        # BART's own forward finds each text's last token in a way that cannot be compiled, and fails on a stray </s>.
        self._last_token_head = getattr(self.model, "classification_head", None)
        self._zero_shot = ZeroShot(self.tokenizer, self.labels, settings.max_windows)
        self._ranker = Ranker(checkpoint)
        unfit = {task_names.ZERO_SHOT: self._zero_shot.unfit, task_names.RANKING: self._ranker.unfit}
        if reason := unfit.get(settings.task):
            raise FatalError(reason)
        self.also = [name for name, reason in unfit.items() if not reason]

    def network(self, layout: str) -> Network:
        if layout == PACKED or (layout == PADDED and self._last_token_head):
            return Network(self.model.base_model, layout == PACKED)
        return Network(self.model, False, self.outputs)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> torch.Tensor:
        if output.ndim == 2:
            return output[: len(batch.starts)]
        if self._last_token_head:
            return self._last_token_head(output.flatten(0, 1)[batch.starts + batch.counts - 1])
        return self.head(output.flatten(0, 1)[batch.starts])

    def probabilities(self, vectors: NDArray[Any], function: str | None = None) -> NDArray[Any]:
        function = function or self._function
        if function == "softmax":
            return softmax(vectors)
        return sigmoid(vectors) if function == "sigmoid" else vectors

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> Sequence[TokenizedInput[EncoderOptions] | RequestError]:
        if isinstance(options, ZeroShotOptions):
            return self._zero_shot.tokenize(expect_all(str, texts), options)
        if isinstance(options, RankOptions) and self._ranker.unfit:
            raise RequestError(Kind.NOT_SUPPORTED, self._ranker.unfit)
        return in_one_window(self.tokenizer, texts, options)

    def finish(
        self, inputs: list[TokenizedInput[EncoderOptions]], vectors: list[list[NDArray[Any]]]
    ) -> list[LabelScores]:
        return [self._predict(tokenized, np.concatenate(each)) for tokenized, each in zip(inputs, vectors, strict=True)]

    def _predict(self, tokenized: TokenizedInput[EncoderOptions], logits: NDArray[Any]) -> LabelScores:
        options, truncated = tokenized.options, tokenized.truncated
        if isinstance(options, ZeroShotOptions):
            return LabelScores(self._zero_shot.scores(logits, options), truncated)
        if isinstance(options, RankOptions):
            return LabelScores([("score", self._ranker.score(logits, options))], truncated)
        options = expect(ClassifyOptions, options)
        [values] = self.probabilities(logits, options.function)
        return scores.top_labels(values, int(logits.argmax()), self.labels, options, truncated)
