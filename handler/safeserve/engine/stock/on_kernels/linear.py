"""Linear layers on linear.c, whose weights are packed once into panels of 16 outputs.

torch cannot multiply int16 matrices. They take two multiplications an instruction, and half of float32's bytes.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.panels import Quantized
from safeserve.engine.stock.on_kernels import library


def _shape(x: torch.Tensor, weight: Any, columns: Any, n: int, depth: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], n))


def _run(x: torch.Tensor, weight: Any, columns: Any, n: int, depth: int) -> torch.Tensor:
    out = _shape(x, weight, columns, n, depth)
    library.call("linear", [x, weight, columns, None, out], x.shape[0], n, x.shape[1], depth, 0)
    return out


_OPERATION = library.operation(
    "panel_linear", "Tensor x, Tensor weight, Tensor columns, int n, int depth", _run, _shape
)


class KernelLinear(torch.nn.Module):
    weight = None  # T5 looks at it
    panels: torch.Tensor
    columns: torch.Tensor

    def __init__(self, layer: Quantized) -> None:
        super().__init__()
        self.outputs, self.inputs = layer.weight.shape
        self.depth = 4 // layer.weight.itemsize
        for name, array in zip(("panels", "columns"), panels.lay_out(layer), strict=True):
            given = torch.from_numpy(array)
            self.register_buffer(name, Device().zeros(array.shape, given.dtype).copy_(given))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The kernel trusts its addresses, so a wrong width or type must stop here.
        rows = x.reshape(-1, self.inputs).float().contiguous()
        out = _OPERATION(rows, self.panels, self.columns, self.outputs, self.depth)
        return out.view(*x.shape[:-1], self.outputs)


def as_arrays(weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """`weight` is [outputs, inputs]."""
    shifts = np.zeros(len(weight), np.float32) if bias is None else bias.detach().float().cpu().numpy()
    return weight.detach().float().cpu().numpy(), shifts


def in_float32(weight: torch.Tensor, bias: torch.Tensor | None) -> KernelLinear:
    return KernelLinear(panels.in_float32(*as_arrays(weight, bias)))


def in_int16(weight: torch.Tensor, bias: torch.Tensor | None) -> KernelLinear:
    return KernelLinear(panels.in_int16(*as_arrays(weight, bias)))
