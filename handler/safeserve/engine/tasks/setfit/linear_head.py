"""A linear head as plain tensors, which any version of any library can read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from safeserve.core.errors import FatalError
from safeserve.engine.encoder.activations import sigmoid
from safeserve.engine.tasks.base import softmax
from safeserve.engine.tasks.scores import Scores

FORMAT = "1"


@dataclass(frozen=True)
class LinearHead:
    weight: NDArray[Any]  # [classes, size]
    bias: NDArray[Any]
    link: str  # softmax, normalised-sigmoid, or for a multi-label head sigmoid
    classes: list[Any]

    def __call__(self, vectors: NDArray[Any]) -> Scores:
        margins = vectors @ self.weight.T + self.bias
        if self.link == "normalised-sigmoid":  # in logarithms, since every sigmoid may underflow
            values = softmax(-np.logaddexp(0, -margins))
        else:
            values = softmax(margins) if self.link == "softmax" else sigmoid(margins)
        return Scores(values, margins.argmax(axis=1), margins > 0 if self.link == "sigmoid" else None)

    def save(self, path: Path) -> None:
        tensors = {"weight": np.ascontiguousarray(self.weight), "bias": np.ascontiguousarray(self.bias)}
        # One entry, because several would be written in a random order.
        described = json.dumps({"format": FORMAT, "link": self.link, "classes": self.classes})
        save_file(tensors, str(path), {"safeserve": described})


def load_linear(path: Path) -> LinearHead:
    with safe_open(str(path), "np") as file:
        described = json.loads((file.metadata() or {}).get("safeserve", "{}"))
        if described.get("format") != FORMAT:
            raise FatalError(
                f"{path} has format {described.get('format')}, and this safeserve reads {FORMAT}. Upgrade."
            )
        return LinearHead(file.get_tensor("weight"), file.get_tensor("bias"), described["link"], described["classes"])
