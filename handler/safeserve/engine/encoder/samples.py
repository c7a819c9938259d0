"""The texts of an encoder's probe, with the stock model's answers, and how far another answer is from those."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core.jobs import Text
from safeserve.core.tolerances import Deviation
from safeserve.engine import probing
from safeserve.models.tokenizer import Encoding
from safeserve.tasks.base import Task

SHORT = (5, 9, 12, 13, 17, 24, 33)  # tokens
LONGEST_PROBED = 512  # Probing a long-context model's longest text would take minutes.


class Sample(NamedTuple):
    text: Text
    tokens: Encoding
    vectors: NDArray[Any]


def usual_length(samples: Iterable[Sample]) -> float:
    """Of a vector. Distances are relative to it."""
    return max(float(np.mean([np.linalg.norm(each.vectors, axis=1).mean() for each in samples])), 1e-6)


def compare(
    task: Task[Any], found: list[NDArray[Any]], samples: list[Sample], scale: float, allowed: Deviation | None
) -> Deviation:
    """Raises Rejected beyond `allowed`. With scores close, a label can differ only on a near-tie."""
    distance = scores = 0.0
    for vectors, (*_, expected) in zip(found, samples, strict=True):
        if vectors.shape != expected.shape:
            raise ValueError(f"the output has the shape {vectors.shape}, and the stock model's {expected.shape}")
        distance = max(distance, float(np.linalg.norm(vectors - expected, axis=1).max()) / scale)
        got, wanted = task.probabilities(vectors), task.probabilities(expected)
        if got is not None and wanted is not None:
            scores = max(scores, float((np.abs(got - wanted) / np.maximum(np.abs(wanted), 1)).max()))
    if allowed and not Deviation(distance, scores).within(allowed):
        how = f"the output differs from the stock model's by {distance:.2%}, and the scores by {scores:.2g}"
        raise probing.wrong_numbers(described(samples), how)
    return Deviation(distance, scores)


def described(samples: list[Sample]) -> str:
    return f"{probing.counted(len(samples), 'text')} of up to {max(len(each.tokens.ids) for each in samples)} tokens"
