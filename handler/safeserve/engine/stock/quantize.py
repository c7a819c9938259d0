"""Converts a loaded model to a precision, by quantizing its linear layers if that is an integer one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels
from safeserve.engine.stock.gpu_int8 import Int8Linear
from safeserve.engine.stock.kernel_linear import KernelLinear


def convert(model: torch.nn.Module, precision: str, device: Device, run_text: Callable[[str], object]) -> None:
    """In place, and for good. An integer precision is that of the linear layers; the rest stays as it is.

    `run_text` runs the model on a text, to calibrate int8.
    """
    if precision == "int8":
        device.check_int8()
        seen = _inputs(model, run_text)

        def in_int8(old: Any, weight: torch.Tensor) -> torch.nn.Module:
            if old not in seen:
                return old
            layer = panels.in_int8(
                *_as_arrays(weight, old.bias), seen.pop(old).float().cpu().numpy(), device.name == "cuda"
            )
            return Int8Linear(layer, weight.device) if device.name == "cuda" else KernelLinear(layer)

        _replace(model, in_int8)
    elif precision == "int16":
        _replace(model, lambda old, weight: KernelLinear(panels.in_int16(*_as_arrays(weight, old.bias))))
    else:
        to_floats(model, precision)


def to_floats(model: torch.nn.Module, precision: str) -> None:
    """As if transformers had loaded it in that type, which leaves some tensors in float32.

    Rounded rotary frequencies would turn a far token by whole radians, and T5's last linear layers would overflow.
    """
    kinds = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if precision == "float16" else [])]
    names = [name for part in model.modules() for kind in kinds for name in getattr(part, kind, None) or ()]
    kept = [
        (module, name, tensor.detach())
        for path, module in model.named_modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if name.endswith("inv_freq") or any(f".{each}." in f".{path}.{name}." for each in names)
    ]
    model.to(getattr(torch, precision))
    for module, name, wide in kept:
        getattr(module, name).data = wide


def _as_arrays(weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[NDArray[Any], NDArray[Any]]:
    shifts = np.zeros(len(weight), np.float32) if bias is None else bias.detach().float().cpu().numpy()
    return weight.detach().float().cpu().numpy(), shifts


def suits_kernels(model: torch.nn.Module, device: Device) -> bool:
    return device.runs_kernels and sum(weight.numel() for *_, weight in _linears(model)) >= panels.FEW_WEIGHTS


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


def _replace(model: torch.nn.Module, make: Callable[[Any, torch.Tensor], torch.nn.Module]) -> None:
    if not (linears := _linears(model)):
        raise NotImplementedError("the model has no linear layer whose inputs are a multiple of 16")
    while linears:  # so that each weight is freed as soon as it is replaced
        parent, name, weight = linears.pop()
        setattr(parent, name, make(getattr(parent, name), weight))


@torch.no_grad()
def _inputs(model: torch.nn.Module, run_text: Callable[[str], object]) -> dict[torch.nn.Module, torch.Tensor]:
    """What each linear layer is given for ordinary texts, [tokens, inputs]."""
    seen: dict[torch.nn.Module, list[torch.Tensor]] = {}

    def note(layer: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        seen.setdefault(layer, []).append(given[0].flatten(0, -2))

    hooks = [getattr(parent, name).register_forward_pre_hook(note) for parent, name, _ in _linears(model)]
    try:
        for text in panels.ORDINARY_TEXTS:
            run_text(text)
    finally:
        for hook in hooks:
            hook.remove()
    return {layer: torch.cat(parts) for layer, parts in seen.items()}
