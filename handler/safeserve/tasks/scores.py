"""From a score for every label to the labels that a caller asked for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core.jobs import Prediction
from safeserve.tasks.base import Reading, plain


class Scores(NamedTuple):
    values: NDArray[Any]  # [texts, labels]
    best: NDArray[Any]  # [texts]: the model's own pick, which is not always its highest score


def predictions(
    readings: list[Reading], score: Callable[[str | None], Scores], labels: Sequence[str]
) -> list[Prediction]:
    """`score` gives all the readings' scores under a function_to_apply."""
    by_function = {function: score(function) for function in {each.options.function for each in readings}}
    if not all(np.isfinite(scores.values).all() for scores in by_function.values()):
        raise FloatingPointError("the model's scores are not finite")
    found = []
    for row, reading in enumerate(readings):
        wanted = reading.options
        scores = by_function[wanted.function]
        values, best = scores.values[row], int(scores.best[row])
        if not wanted.ranked:
            order = list(range(len(values)))
        elif wanted.top_k == 1:
            order = [best]
        else:
            order = [best, *(column for column in np.argsort(-values, kind="stable").tolist() if column != best)]
        pairs = [(labels[column], plain(values[column])) for column in order[: wanted.top_k]]
        found.append(Prediction(pairs, reading.truncated))
    return found
