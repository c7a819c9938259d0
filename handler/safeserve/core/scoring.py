"""What a classifier's scores stand for, and how a temperature changes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SINGLE_LABEL = "single-label"  # probabilities that add up to 1
MULTI_LABEL = "multi-label"  # a probability for each label on its own
MULTI_OUTPUT = "multi-output"  # several outputs, each with classes of its own
RAW = "raw"  # no probabilities: a regression, or logits
CALIBRATED = (SINGLE_LABEL, MULTI_LABEL)

_LEAST = 1e-30  # in place of a probability of 0
_LEAST_BELOW_ONE = 1e-7  # float32 cannot tell a probability that is closer to 1


def with_temperature(probabilities: NDArray[Any], temperature: float, scoring: str) -> NDArray[Any]:
    """[texts, labels], as if the logits had been divided by the temperature. No text's order of labels changes."""
    exact = np.asarray(probabilities, dtype=np.float64)
    logits = np.log(np.maximum(exact, _LEAST)) / temperature
    if scoring == MULTI_LABEL:
        others = np.log(np.maximum(1 - exact, _LEAST_BELOW_ONE)) / temperature
        return np.exp(logits - np.logaddexp(logits, others))
    shifted = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)
