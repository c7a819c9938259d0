"""How alike two embeddings are."""

import math

from safeserve.core.jobs import Embedding


def similarity(one: Embedding, other: Embedding, measure: str) -> float:
    """A distance is negated, as sentence-transformers does, so that a larger number always means more alike."""
    import numpy as np  # An embedding has brought it along, and a classifier's worker never needs it.

    first, second = one.vector.astype(float), other.vector.astype(float)
    if one.indices is not None and other.indices is not None:
        size = 1 + max(one.indices.max(initial=0), other.indices.max(initial=0))
        first, second = np.bincount(one.indices, first, size), np.bincount(other.indices, second, size)
    if measure == "euclidean":
        return -float(np.linalg.norm(first - second))
    if measure == "manhattan":
        return -float(np.abs(first - second).sum())
    lengths = math.sqrt((first @ first) * (second @ second)) if measure == "cosine" else 1.0
    return float(first @ second / lengths) if lengths else 0.0
