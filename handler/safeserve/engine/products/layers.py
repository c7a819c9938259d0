"""Puts a loaded model into a precision."""

from collections.abc import Callable

import torch

from safeserve.engine.device import Device
from safeserve.engine.products import panels
from safeserve.engine.products.int8 import Int8Linear

INTEGERS = ("int16", "int8")
_WORTH_A_KERNEL = 1e6  # weights. Below this the time goes elsewhere.


def convert(model: torch.nn.Module, precision: str, device: Device) -> None:
    """In place, and for good. An integer precision is that of the linear layers; the rest stays as it is."""
    if precision == "int8":
        _replace(model, lambda weight, bias: Int8Linear(weight, bias, device.name == "cuda"))
    elif precision == "int16":
        _replace(model, lambda weight, bias: panels.PanelLinear(weight, bias, whole=True))
    else:
        model.to(getattr(torch, precision))


def lay_in_panels(model: torch.nn.Module) -> None:
    """Still float32, and the same numbers but for the order of the sums."""
    _replace(model, lambda weight, bias: panels.PanelLinear(weight, bias, whole=False))


def suits_kernel(model: torch.nn.Module, device: Device) -> bool:
    return device.runs_kernel and sum(weight.numel() for *_, weight in _linears(model)) >= _WORTH_A_KERNEL


def _linears(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Each with its parent, its name there, and its weight as [outputs, inputs]."""
    found = []
    for parent in model.modules():
        for name, child in parent.named_children():
            weight = getattr(child, "weight", None)
            if isinstance(weight, torch.Tensor) and type(child).__name__ in ("Linear", "Conv1D"):
                weight = weight if isinstance(child, torch.nn.Linear) else weight.T  # GPT-2's
                if weight.shape[1] % panels.PANEL == 0:
                    found.append((parent, name, weight))
    return found


def _replace(model: torch.nn.Module, make: Callable[[torch.Tensor, torch.Tensor | None], torch.nn.Module]) -> None:
    if not (linears := _linears(model)):
        raise NotImplementedError("the model has no linear layer whose inputs are a multiple of 16")
    while linears:  # so that each weight is freed as soon as it is replaced
        parent, name, weight = linears.pop()
        setattr(parent, name, make(weight, getattr(parent, name).bias))
