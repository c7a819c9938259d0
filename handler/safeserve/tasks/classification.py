"""transformers' sequence classifiers, of texts and of pairs. They also rank, and classify zero-shot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import RequestError, StartError
from safeserve.core.jobs import Entailment, Options, Prediction, Ranking
from safeserve.core.settings import Settings
from safeserve.tasks import scores
from safeserve.tasks.base import PACKED, PADDED, TRIAL, Batch, Network, Reading, sigmoid, softmax
from safeserve.tasks.ranking import Ranker
from safeserve.tasks.transformers_task import Headed
from safeserve.tasks.zero_shot import ZeroShot


class SequenceClassification(Headed):
    pairs = True
    trial = (TRIAL, Options())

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
        zero_shot, ranker = ZeroShot(self.prepare, self.labels, settings.max_windows), Ranker(self.prepare, checkpoint)
        self._uses: dict[type, ZeroShot | Ranker] = {Entailment: zero_shot, Ranking: ranker}
        unfit = {task_names.ZERO_SHOT: zero_shot.unfit, task_names.RANKING: ranker.unfit}
        if reason := unfit.get(settings.task):
            raise StartError(reason)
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
        return softmax(vectors) if function == "softmax" else sigmoid(vectors) if function == "sigmoid" else vectors

    def read(self, texts: Sequence[Any], options: Any) -> list[Reading | RequestError]:
        use = self._uses.get(type(options))
        return use.read(texts, options) if use else super().read(texts, options)

    def finish(self, readings: list[Reading], vectors: list[list[NDArray[Any]]]) -> list[Prediction]:
        return [self._answer(reading, np.concatenate(each)) for reading, each in zip(readings, vectors, strict=True)]

    def _answer(self, reading: Reading, logits: NDArray[Any]) -> Prediction:
        if use := self._uses.get(type(reading.options)):
            return use.answer(reading, logits)
        found = scores.Scores(self.probabilities(logits, reading.options.function), logits.argmax(axis=1))
        return scores.predictions([reading], lambda _: found, self.labels)[0]
