"""The activations that a saved model names as classes of torch's, as functions of NumPy arrays."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core import extras

Activation = Callable[[NDArray[Any]], NDArray[Any]]


def identity(values: NDArray[Any]) -> NDArray[Any]:
    return values


def sigmoid(values: NDArray[Any]) -> NDArray[Any]:
    return np.exp(-np.logaddexp(0, -values))


def relu(values: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(values, 0)


_COMMON: dict[str, Activation] = {"Identity": identity, "Sigmoid": sigmoid, "Tanh": np.tanh, "ReLU": relu}


def named(import_path: str, weights: Mapping[str, NDArray[Any]] = {}) -> Activation:
    """Only a rare one imports torch. A path outside torch.nn runs that code, so the model has to be trusted."""
    name, own = import_path.rpartition(".")[2], import_path.startswith("torch.nn.")
    if own and name in _COMMON and not weights:
        return _COMMON[name]
    extras.require("torch", f"The model has the activation {name}")
    torch = importlib.import_module("torch")
    module = getattr(torch.nn, name)() if own else pkgutil.resolve_name(import_path)()
    if weights:  # A cross-encoder saves none for its activation.
        module.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    return of_module(module.eval())


def of_module(module: Any) -> Activation:
    torch = importlib.import_module("torch")
    return lambda values: module(torch.tensor(values)).detach().numpy()
