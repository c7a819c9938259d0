"""SetFit: a sentence embedding, then a head. It needs neither setfit nor sentence-transformers installed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.folder import LINEAR_HEAD, SETFIT_HEAD, Checkpoint
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import (
    LabelScores,
    Text,
    expect,
    expect_all,
)
from safeserve.core.options import ClassifyOptions, EncoderOptions
from safeserve.tasks.base import TRIAL, TokenizedInput
from safeserve.tasks.embedding import Embedder
from safeserve.tasks.scores import Scores, top_labels
from safeserve.tasks.setfit.linear_head import Linear, load_linear


class SetFit(Embedder):
    also = ()
    trial = (TRIAL, ClassifyOptions())

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = read_config(checkpoint.root / "config_setfit.json", {})
        if config.get("normalize_embeddings"):
            self.stages.append(torch.nn.functional.normalize)
        self._default_prompt = checkpoint.sentence.prompt if checkpoint.sentence else ""
        self.head: Callable[[NDArray[Any]], Scores]
        if checkpoint.head and checkpoint.head.name == LINEAR_HEAD:
            self.head = linear = load_linear(checkpoint.head, self.dimensions)
            classes = linear.classes
        else:
            from safeserve.tasks.setfit import pickled_head  # only a pickle needs scikit-learn

            pickled = pickled_head.load_head(checkpoint.root / SETFIT_HEAD, self.dimensions)
            self.head, classes = pickled.score, pickled.classes
            self.warnings += pickled.warnings
        self.labels = _name_classes(classes, config.get("labels"))
        self.smooth = isinstance(self.head, Linear)

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any] | None:
        """A tree or a vote may jump at the last bit of a right vector, so only the vectors are compared."""
        return self.head(vectors).values if self.smooth else None

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> list[TokenizedInput[EncoderOptions] | RequestError]:
        if not isinstance(options, ClassifyOptions) or not all(isinstance(text, str) for text in texts):
            message = "SetFit classifies single texts: pairs, ranking and candidate_labels need another kind of model."
            raise RequestError(Kind.NOT_SUPPORTED, message)
        if options.function:
            message = "function_to_apply does not apply to SetFit, whose head gives its own scores. Leave it out."
            raise RequestError(Kind.INVALID_PARAMETER, message)
        return self.prompted(expect_all(str, texts), options, self._default_prompt)

    def finish(
        self, inputs: list[TokenizedInput[EncoderOptions]], vectors: list[list[NDArray[Any]]]
    ) -> list[LabelScores]:
        scores = self.head(np.concatenate([each for [each] in vectors]))
        return [
            top_labels(values, int(best), self.labels, expect(ClassifyOptions, tokenized.options), tokenized.truncated)
            for tokenized, values, best in zip(inputs, scores.values, scores.best, strict=True)
        ]


def _name_classes(classes: list[Any], labels: list[Any] | None) -> list[str]:
    """As setfit does: a number is an index into the labels, and a string is already a label."""
    if not labels or any(isinstance(each, str) for each in classes):
        return [str(each) for each in classes]
    if not all(0 <= int(each) < len(labels) for each in classes):
        raise FatalError(
            f"config_setfit.json has {len(labels)} labels, and the head predicts classes {min(classes)} to "
            f"{max(classes)}. List one label for each class from 0, or set labels to null."
        )
    return [str(labels[int(each)]) for each in classes]
