"""Linear layers on panels.c.

torch has no product of 16-bit integers. They do two multiplications where float32 does one, from half the bytes.
"""

from typing import Any

import torch
from torch.nn import functional

from safeserve.engine.products import kernel

PANEL = 16
_WIDEST_TILE = 64


def _shape(x: torch.Tensor, weight: Any, scales: Any, bias: Any, n: int, whole: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], n))


def _run(x: torch.Tensor, weight: Any, scales: Any, bias: Any, n: int, whole: int) -> torch.Tensor:
    out = x.new_empty((x.shape[0], n))
    kernel.call("linear", [x, weight, scales, bias, out], x.shape[0], n, x.shape[1], whole)
    return out


_OPERATION = kernel.operation(
    "panel_linear", "Tensor x, Tensor weight, Tensor scales, Tensor bias, int n, int whole", _run, _shape
)


class PanelLinear(torch.nn.Module):
    weight = None  # T5 looks at it
    panels: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, whole: bool) -> None:
        """`weight` is [outputs, inputs]. With `whole`, it is rounded to 16-bit integers, and so is each input."""
        super().__init__()
        self.outputs, self.inputs, self.whole = *weight.shape, int(whole)
        padding = -self.outputs % _WIDEST_TILE
        weight = functional.pad(weight, (0, 0, 0, padding)) if padding else weight
        scales = weight.new_ones(1)
        if whole:
            scales = torch.maximum(weight.abs().amax(1) / 32767, weight.norm(dim=1) / 65000).clamp(min=1e-30)
            weight = (weight / scales[:, None]).round_().to(torch.int16).contiguous().view(torch.int32)
        self.register_buffer("panels", weight.reshape(-1, PANEL, weight.shape[1]).transpose(1, 2).contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer(
            "offsets", functional.pad(torch.zeros(self.outputs) if bias is None else bias, (0, padding))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The kernel trusts its addresses, so a wrong width or type must stop here.
        rows = x.reshape(-1, self.inputs).float().contiguous()
        out = _OPERATION(rows, self.panels, self.scales, self.offsets, self.outputs, self.whole)
        return out.view(*x.shape[:-1], self.outputs)
