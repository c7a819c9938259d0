"""A step's logits stay where they were made, and only each sequence's best tokens are taken from there."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CANDIDATES = 64  # enough for the usual top_k of 50, with some tokens banned

Scores = NDArray[np.float32]
Ids = NDArray[np.int64]


class Logits(NamedTuple):
    tokens: Ids  # best first, and the lowest id first among equals
    values: Scores
    total: float  # the logsumexp of the whole row
    copy: Callable[[], Scores]

    def whole(self) -> Scores:
        """A copy of the row. The next step may overwrite the original."""
        return self.copy()


def summarize(row: Scores) -> Logits:
    if not np.isfinite(total := log_sum_exp(row)):
        raise FloatingPointError("the model's output is not finite")
    tokens = best(row, CANDIDATES)
    return Logits(tokens, row[tokens], total, row.copy)


def best(scores: Scores, count: int) -> Ids:
    """The places of the highest scores, in order. Partitioning the scores alone is much quicker than with places."""
    below = max(0, len(scores) - count)
    [places] = np.nonzero(scores >= np.partition(scores, below)[below])
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def log_sum_exp(scores: Scores) -> float:
    top = float(scores.max())
    return top + float(np.log(np.exp(scores - top).sum())) if np.isfinite(top) else top
