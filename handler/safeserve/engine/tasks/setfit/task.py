"""SetFit: a sentence embedding, then a head. It needs neither setfit nor sentence-transformers installed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.folder import LINEAR_HEAD, Checkpoint
from safeserve.checkpoint.modules import SETFIT_CONFIG
from safeserve.core.breaks import Span
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import LabelScores, Prediction, Text, expect, expect_all
from safeserve.core.options import ClassifyOptions, EncoderOptions
from safeserve.core.scoring import MULTI_LABEL, MULTI_OUTPUT, SINGLE_LABEL
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.encoder.stages import normalized
from safeserve.engine.tasks.base import TRIAL, TokenizedInput
from safeserve.engine.tasks.scores import Classifier, Labeller, Scores
from safeserve.engine.tasks.setfit import head_pickle
from safeserve.engine.tasks.setfit.linear_forms import as_linear
from safeserve.engine.tasks.setfit.linear_head import LinearHead, load_linear
from safeserve.engine.tasks.setfit.other_head import Head, load_head

_SPANS = (
    "This is one half of an aspect-based model (span_context). It reads `span:sentence`, where the span is an aspect "
    "with {} words on each side. safeserve does not find the aspects, so send texts in that form."
)


class SetFit(Classifier):
    trial = (TRIAL, ClassifyOptions())

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder, linear: LinearHead | None = None
    ) -> None:
        assert checkpoint.sentence and checkpoint.head
        self.prompts = checkpoint.prompts
        self.encoder = encoder
        self.dimensions = min(self.encoder.size, checkpoint.sentence.dimensions or self.encoder.size)
        config = read_config(checkpoint.root / SETFIT_CONFIG, {})
        self._normalizes = config.get("normalize_embeddings")
        if "span_context" in config:
            self.encoder.warnings.append(_SPANS.format(config["span_context"]))
        head = _read_head(checkpoint, self.dimensions, linear)
        self.head, classes = head.score, head.classes
        self.encoder.warnings += head.warnings
        self._per_output = isinstance(classes[0], tuple)
        self.labels = (_name_outputs if self._per_output else _name_classes)(classes, config.get("labels"))
        self.smooth = isinstance(self.head, LinearHead)
        single = self.head(np.ones((1, self.dimensions), dtype=np.float32)).predicted is None
        scoring = SINGLE_LABEL if single else MULTI_OUTPUT if self._per_output else MULTI_LABEL
        self.labeller = Labeller(
            encoder, self.labels, scoring, checkpoint, settings, classes if self._per_output else ()
        )

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any] | None:
        """A tree or a vote may jump at the last bit of a right vector, so only the vectors are compared."""
        return self.labeller.calibrated(self._score(vectors).values) if self.smooth else None

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> Sequence[TokenizedInput[EncoderOptions] | RequestError]:
        if not isinstance(options, ClassifyOptions) or not all(isinstance(text, str) for text in texts):
            message = "SetFit classifies single texts: pairs, ranking and candidate_labels need another kind of model."
            raise RequestError(Kind.NOT_SUPPORTED, message)
        if options.function:
            message = "function_to_apply does not apply to SetFit, whose head gives its own scores. Leave it out."
            raise RequestError(Kind.INVALID_PARAMETER, message)
        return self.labeller.tokenize(texts, options, self.prompts.find(options))

    def finish(
        self, inputs: list[TokenizedInput[EncoderOptions]], vectors: list[list[NDArray[Any]]]
    ) -> list[LabelScores]:
        scores = self._score(np.concatenate([window for windows in vectors for window in windows]))
        found, first = [], 0
        for text in inputs:
            values = scores.values[first : first + len(text.windows)]
            labels = None if scores.predicted is None else self._predicted_labels(scores.predicted[first])
            found.append(self.labeller.decide(text, values, int(scores.best[first]), labels))
            first += len(text.windows)
        return found

    def merge(self, pieces: Sequence[Prediction], spans: Sequence[Span], options: EncoderOptions) -> LabelScores:
        return self.labeller.merge(expect_all(LabelScores, pieces), spans, expect(ClassifyOptions, options))

    def _score(self, vectors: NDArray[Any]) -> Scores:
        vectors = vectors[:, : self.dimensions]
        return self.head(normalized(vectors) if self._normalizes else vectors)

    def _predicted_labels(self, predicted: NDArray[Any]) -> list[Any]:
        if self._per_output:
            return predicted.tolist()
        return [label for label, chosen in zip(self.labels, predicted, strict=True) if chosen]


def _read_head(checkpoint: Checkpoint, size: int, stored: LinearHead | None) -> Head:
    path = checkpoint.head
    assert path
    linear = stored or (load_linear(path) if path.name == LINEAR_HEAD else as_linear(head_pickle.outline(path)))
    if linear is None:
        return load_head(path, size, checkpoint.may_unpickle)
    if linear.weight.shape[1] != size:
        raise FatalError(f"{path} takes vectors of {linear.weight.shape[1]} numbers, and the body gives {size}.")
    return Head(linear, linear.classes, [])


def _name_outputs(columns: list[tuple[int, Any]], labels: list[Any] | None) -> list[str]:
    """For a head with several outputs that each have their own classes, as in `urgency=2`."""
    outputs = _name_classes([output for output, _ in columns], labels)
    return [f"{name}={value}" for name, (_, value) in zip(outputs, columns, strict=True)]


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
