"""From a score for every label to the labels that a caller asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core.jobs import LabelScores
from safeserve.core.options import ClassifyOptions
from safeserve.tasks.base import round_score


class Scores(NamedTuple):
    values: NDArray[Any]  # [texts, labels]
    best: NDArray[Any]  # [texts]: the model's own pick, which is not always its highest score
    predicted: NDArray[Any] | None = None  # [texts, outputs]: what a head with several outputs predicts for each


def top_labels(
    values: NDArray[Any], best: int, labels: Sequence[str], options: ClassifyOptions, truncated: bool
) -> LabelScores:
    """For one text."""
    if not np.isfinite(values).all():
        raise FloatingPointError("the model's scores are not finite")
    if not options.ranked:
        order = list(range(len(values)))
    elif options.top_k == 1:
        order = [best]
    else:
        order = [best, *(column for column in np.argsort(-values, kind="stable").tolist() if column != best)]
    return LabelScores([(labels[column], round_score(values[column])) for column in order[: options.top_k]], truncated)
