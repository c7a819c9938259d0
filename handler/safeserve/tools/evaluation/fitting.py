"""Fits a temperature, and the threshold at which the answered rows reach an accuracy."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.stats import beta, norm

from safeserve.core.errors import FatalError
from safeserve.core.scoring import MULTI_LABEL, SINGLE_LABEL, with_temperature
from safeserve.tools.evaluation.examples import Scored

LEAST_ROWS = 100
_TEMPERATURES = (0.001, 100.0)
# That a threshold which falls short still passes. It is small, because the lowest of many that pass is taken.
_RISK = 0.01
_RISK_WITHOUT_SCORES = 1e-6


def fit_temperature(scored: Scored) -> float:
    """The one that makes the true labels likeliest."""
    if (rows := len(scored.truth)) < LEAST_ROWS:
        raise FatalError(
            f"{rows} labelled rows are too few to calibrate on. It takes {LEAST_ROWS}, and 1,000 are better."
        )
    truth, doubt = scored.indicators(scored.truth), 1 / (rows + 2)
    # The targets fall short of certainty, as Platt's do. Else rows without an error would push every score to 1.
    targets = np.where(truth, 1 - doubt, doubt if scored.multi_label else doubt / (len(scored.labels) - 1))
    targets = targets if scored.multi_label else targets * truth.any(axis=1, keepdims=True)  # Some have no known label.

    def loss(log_temperature: float) -> float:
        scores = np.clip(_scores(scored, math.exp(log_temperature)), 1e-300, 1 - 1e-15)
        absent = (1 - targets) * np.log1p(-scores) if scored.multi_label else 0
        return -float(np.sum(targets * np.log(scores) + absent))

    found = minimize_scalar(loss, bounds=tuple(map(math.log, _TEMPERATURES)), method="bounded")
    return float(f"{math.exp(found.x):.5g}")


def at_temperature(scored: Scored, temperature: float) -> Scored:
    scores = _scores(scored, temperature)
    picks = np.abs(scored.scores - scored.confidence[:, None]).argmin(axis=1)
    return dataclasses.replace(scored, scores=scores, confidence=scores[np.arange(len(picks)), picks])


def fit_threshold(confidence: NDArray[Any], right: NDArray[np.bool_], accuracy: float) -> float:
    """The lowest at which new rows can be expected to reach the accuracy, so that as many as possible are answered.

    Two lower bounds have to reach it: Clopper-Pearson on the answered rows' accuracy, and one on their mean score.
    With few rows, only a lucky sample passes the first, and the scores share little of its luck. A far stricter bound
    on the accuracy suffices alone, for a model that is right more often than any temperature makes it say.
    """
    least = math.ceil(math.log(_RISK) / math.log(accuracy))  # without a single error
    if len(right) < least:
        raise FatalError(f"{len(right):,} rows are too few to show an accuracy of {accuracy:.2%}. It takes {least:,}.")
    thresholds, groups = np.unique(np.floor(confidence * 1e6) / 1e6, return_inverse=True)

    def answered_sum(values: NDArray[Any] | None) -> NDArray[Any]:
        """At each threshold."""
        return np.bincount(groups, weights=values)[::-1].cumsum()[::-1]

    answered, correct = answered_sum(None), answered_sum(right)

    def lower_bound(risk: float) -> NDArray[Any]:
        return np.where(correct > 0, beta.ppf(risk, np.maximum(correct, 1), answered - correct + 1), 0)

    mean = np.minimum(answered_sum(confidence) / answered, 1)
    with_scores = np.minimum(lower_bound(_RISK), mean - norm.isf(_RISK) * np.sqrt(mean * (1 - mean) / answered))
    shown = np.maximum(with_scores, lower_bound(_RISK_WITHOUT_SCORES))
    if (reaching := np.flatnonzero(shown >= accuracy)).size:
        return float(thresholds[reaching[0]])
    best = int(np.argmax(shown))
    raise FatalError(
        f"No threshold shows an accuracy of {accuracy:.2%} on these {len(right):,} rows, with a margin for chance. The "
        f"best is {math.floor(shown[best] * 1e4) / 1e4:.2%}, with {answered[best] / len(right):.0%} of the rows "
        "answered. Ask for less, calibrate on more rows, or train on more examples."
    )


def _scores(scored: Scored, temperature: float) -> NDArray[Any]:
    return with_temperature(scored.scores, temperature, MULTI_LABEL if scored.multi_label else SINGLE_LABEL)
