"""Linear layers on linear.c, whose weights are packed once into panels of 16 outputs.

torch cannot multiply int16 matrices. They take two multiplications an instruction, and half of float32's bytes.
"""

from typing import Any

import torch
from torch.nn import functional

from safeserve.engine.kernels import library

PANEL = 16
_WIDEST_TILE = 64


def _shape(x: torch.Tensor, weight: Any, columns: Any, n: int, depth: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], n))


def _run(x: torch.Tensor, weight: Any, columns: Any, n: int, depth: int) -> torch.Tensor:
    out = _shape(x, weight, columns, n, depth)
    library.call("linear", [x, weight, columns, out], x.shape[0], n, columns.shape[1], x.shape[1], depth)
    return out


_OPERATION = library.operation(
    "panel_linear", "Tensor x, Tensor weight, Tensor columns, int n, int depth", _run, _shape
)


class KernelLinear(torch.nn.Module):
    weight = None  # T5 looks at it
    panels: torch.Tensor
    columns: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, scales: torch.Tensor | None = None) -> None:
        """`weight` is [outputs, inputs]: float32, or integers with a scale for each output. Inputs follow it."""
        super().__init__()
        self.outputs, self.inputs, self.depth = *weight.shape, 4 // weight.element_size()
        columns = torch.zeros(3, self.outputs)
        columns[0], columns[1] = (0 if each is None else each for each in (bias, scales))
        if weight.dtype == torch.int8:
            columns[2] = weight.sum(1) * columns[1]
        padding = -self.outputs % _WIDEST_TILE
        weight = functional.pad(weight, (0, 0, 0, padding)) if padding else weight
        steps = weight if scales is None else weight.contiguous().view(torch.int32)
        self.register_buffer("panels", steps.reshape(-1, PANEL, steps.shape[1]).transpose(1, 2).contiguous())
        self.register_buffer("columns", functional.pad(columns, (0, padding)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The kernel trusts its addresses, so a wrong width or type must stop here.
        rows = x.reshape(-1, self.inputs).float().contiguous()
        out = _OPERATION(rows, self.panels, self.columns, self.outputs, self.depth)
        return out.view(*x.shape[:-1], self.outputs)


def in_int16(weight: torch.Tensor, bias: torch.Tensor | None) -> KernelLinear:
    scales = torch.maximum(weight.abs().amax(1) / 32767, weight.norm(dim=1) / 65000).clamp(min=1e-30)
    return KernelLinear((weight / scales[:, None]).round_().to(torch.int16), bias, scales)
