"""Fits a temperature, and the threshold at which the answered rows reach an accuracy."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from safeserve.core.errors import FatalError
from safeserve.core.scoring import MULTI_LABEL, SINGLE_LABEL, with_temperature
from safeserve.evaluation.examples import Scored

LEAST_ROWS = 100
_TEMPERATURES = (0.001, 100.0)
_EXPECTED_ERRORS = 3  # With fewer rows than hold this many errors at an accuracy, luck alone may reach it.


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
    """The lowest that reaches the accuracy, so that as many rows as possible are answered."""
    least = math.ceil(round(_EXPECTED_ERRORS / (1 - accuracy), 6))
    if len(right) < least:
        raise FatalError(f"{len(right):,} rows are too few to show an accuracy of {accuracy:.2%}. It takes {least:,}.")
    thresholds, groups = np.unique(np.floor(confidence * 1e6) / 1e6, return_inverse=True)
    answered = np.bincount(groups)[::-1].cumsum()[::-1]  # at each threshold
    accuracies = np.bincount(groups, weights=right)[::-1].cumsum()[::-1] / answered
    enough = answered >= least
    if (reaching := np.flatnonzero(enough & (accuracies >= accuracy))).size:
        return float(thresholds[reaching[0]])
    best = int(np.argmax(np.where(enough, accuracies, -1)))
    raise FatalError(
        f"No threshold reaches an accuracy of {accuracy:.2%} on {least:,} rows or more. The best is "
        f"{accuracies[best]:.2%}, with {answered[best] / len(right):.0%} of the rows answered. Ask for less, or train "
        "on more examples."
    )


def _scores(scored: Scored, temperature: float) -> NDArray[Any]:
    return with_temperature(scored.scores, temperature, MULTI_LABEL if scored.multi_label else SINGLE_LABEL)
