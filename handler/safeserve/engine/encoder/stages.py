"""sentence-transformers' modules that work on the pooled vector. They run on the CPU, in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.files import AGAIN
from safeserve.checkpoint.modules import Module
from safeserve.checkpoint.weights import find_files
from safeserve.core.errors import FatalError
from safeserve.engine import arrays
from safeserve.engine.encoder import activations

Stage = Callable[[NDArray[Any]], NDArray[Any]]


class Stages:
    def __init__(self, modules: list[Module]) -> None:
        """Dropout does nothing outside training."""
        self._stages = [_load(module) for module in modules if module.kind != "Dropout"]

    def __call__(self, vectors: NDArray[Any]) -> NDArray[Any]:
        for stage in self._stages:
            vectors = stage(vectors)
        return vectors


def normalized(vectors: NDArray[Any]) -> NDArray[Any]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _load(module: Module) -> Stage:
    if module.kind == "Normalize":
        return normalized
    try:
        return _dense(module) if module.kind == "Dense" else _layer_norm(module)
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        problem = " ".join(str(error).split())[:200]
        raise FatalError(f"{module.config_path} does not describe the module's weights ({problem}). {AGAIN}") from None


def _check_shapes(weights: dict[str, NDArray[Any]], shapes: dict[str, tuple[int, ...]]) -> None:
    if (found := {name: each.shape for name, each in weights.items()}) != shapes:
        raise ValueError(f"they are {found}")


def _dense(module: Module) -> Stage:
    config = module.config
    inputs, outputs, adds_input = config["in_features"], config["out_features"], config.get("use_residual")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if config.get("bias", True):
        shapes["linear.bias"] = (outputs,)
    if adds_input and inputs != outputs:
        shapes["residual.weight"] = (outputs, inputs)
    weights, prefix = dict(arrays.read(find_files(module.folder))), "activation_function."
    learnt = {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}
    _check_shapes(weights, shapes)
    activation = activations.named(config.get("activation_function", "torch.nn.Tanh"), learnt)

    def apply(vectors: NDArray[Any]) -> NDArray[Any]:
        output = activation(vectors @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if not adds_input:
            return output
        return output + (vectors if inputs == outputs else vectors @ weights["residual.weight"].T)

    return apply


def _layer_norm(module: Module) -> Stage:
    weights = dict(arrays.read(find_files(module.folder)))
    _check_shapes(weights, dict.fromkeys(("norm.weight", "norm.bias"), (module.config["dimension"],)))

    def apply(vectors: NDArray[Any]) -> NDArray[Any]:
        centred = vectors - vectors.mean(axis=1, keepdims=True)
        return (
            centred / np.sqrt(vectors.var(axis=1, keepdims=True) + 1e-5) * weights["norm.weight"] + weights["norm.bias"]
        )

    return apply
