"""Zero-shot classification: each candidate label becomes a hypothesis, and a model of entailment judges it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core.breaks import Span
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import LabelScores
from safeserve.core.options import ZeroShotOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder, TokenizingEncoder
from safeserve.engine.tasks.base import TokenizedInput, merge_scores, round_score, softmax
from safeserve.engine.tokens.tokenizer import Encoding, too_long

_MOST_CHARACTERS = 4_000_000  # Only a text of very few tokens for its length comes near.


class ZeroShot:
    def __init__(self, encoder: Encoder, labels: Sequence[str], settings: Settings) -> None:
        self._encoder, self._most_labels, self._threshold = encoder, settings.max_windows, settings.threshold

        def column(start: str) -> int | None:
            return next((place for place, label in enumerate(labels) if label.lower().startswith(start)), None)

        entailment, contradiction = column("entail"), column("contradict")
        if contradiction is None:
            contradiction = -1 if entailment == 0 else 0
        self._columns = [contradiction, entailment or 0]
        self.unfit = None
        if entailment is None or len(labels) < 2:
            self.unfit = 'Zero-shot classification needs a model with the label "entailment" in its config.json.'

    def tokenize(
        self, texts: Sequence[str], options: ZeroShotOptions, prompt: str
    ) -> list[TokenizedInput[ZeroShotOptions] | RequestError]:
        if self.unfit:
            raise RequestError(Kind.NOT_SUPPORTED, self.unfit)
        if (count := len(options.candidate_labels)) > self._most_labels:
            message = f"candidate_labels has {count:,} labels; the limit is {self._most_labels:,} (max_windows)."
            raise RequestError(Kind.TOO_LARGE, message)
        # Not str.format, which would follow a template into attributes, or pad it to any width.
        hypotheses = [options.hypothesis_template.replace("{}", label, 1) for label in options.candidate_labels]
        cutting = dataclasses.replace(options, strategy="only_first")
        inputs: list[TokenizedInput[ZeroShotOptions] | RequestError] = []
        for text in texts:
            premise, before = text, prompt
            if isinstance(self._encoder, TokenizingEncoder) and not self._encoder.as_messages:  # once for all labels
                tokenizer, whole, before = self._encoder.tokenizer, prompt + text, ""
                limit = tokenizer.limit(options)
                premise = tokenizer.shortened(whole, limit, options.side or tokenizer.stock.truncation_side)
                if premise != whole and not options.truncate:
                    inputs.append(too_long(None, limit))
                    continue
            if len(premise) * count > _MOST_CHARACTERS:
                message = f"is too long to be read once for each of {count:,} labels. Shorten it."
                inputs.append(RequestError(Kind.TOO_LARGE, message, index=0))
                continue
            found = self._encoder.tokenize([(premise, hypothesis) for hypothesis in hypotheses], cutting, before)
            windows = [each for each in found if isinstance(each, Encoding)]
            errors = (each for each in found if isinstance(each, RequestError))
            inputs.append(next(errors, None) or TokenizedInput(options, windows))
        return inputs

    def decide(self, logits: NDArray[Any], options: ZeroShotOptions, truncated: bool) -> LabelScores:
        labels, logits = options.candidate_labels, logits[:, self._columns]
        scores = softmax(logits)[:, 1] if options.multi_label or len(labels) == 1 else softmax(logits[:, 1])
        return self._ranked(scores, None, options, truncated)

    def merge(self, pieces: Sequence[LabelScores], spans: Sequence[Span], options: ZeroShotOptions) -> LabelScores:
        by_label = [dict(piece.scores) for piece in pieces]
        values = np.array([[scores[label] for label in options.candidate_labels] for scores in by_label])
        return self._ranked(*merge_scores(values, spans, options), options, truncated=False)

    def _ranked(
        self, scores: NDArray[Any], spans: list[Span] | None, options: ZeroShotOptions, truncated: bool
    ) -> LabelScores:
        order = np.argsort(-scores, kind="stable")
        ranked = [(options.candidate_labels[place], round_score(scores[place])) for place in order]
        threshold = self._threshold if options.threshold is None else options.threshold
        unsure = None if threshold is None else ranked[0][1] < threshold
        return LabelScores(ranked, truncated, unsure=unsure, spans=spans and [spans[place] for place in order])
