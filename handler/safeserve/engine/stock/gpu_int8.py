"""A linear layer in int8 on a GPU, where cuBLAS does the product."""

import torch
from torch.nn import functional

from safeserve.engine.native.kernels.panels import Quantized, rotation

_LEAST_ROWS = 17  # cuBLAS takes no fewer


class Int8Linear(torch.nn.Module):
    weight = None  # T5 looks at it
    gains: torch.Tensor
    shifts: torch.Tensor
    rotation: torch.Tensor
    rounded: torch.Tensor
    scales: torch.Tensor
    sums: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, layer: Quantized, device: torch.device) -> None:
        super().__init__()
        self.outputs, padding = len(layer.weight), -len(layer.weight) % 8
        rounded, scales, offsets, balance = (torch.tensor(each, device=device) for each in layer)
        self.register_buffer("gains", balance[0].clone())
        self.register_buffer("shifts", balance[1].clone())
        self.register_buffer("rotation", torch.tensor(rotation(layer.weight.shape[1]), device=device))
        self.register_buffer("offsets", offsets)
        self.register_buffer("sums", rounded.sum(1) * scales)
        self.register_buffer("scales", functional.pad(scales, (0, padding)))
        self.register_buffer("rounded", functional.pad(rounded, (0, 0, 0, padding)).contiguous())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).float() * self.gains + self.shifts
        rows = (rows.reshape(-1, len(self.rotation)) @ self.rotation).reshape(rows.shape)
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low).clamp(min=1e-30) / 255
        levels = ((rows - low) / step).round()  # 0 to 255
        signed, low = functional.pad(levels - 128, (0, 0, 0, _LEAST_ROWS)).to(torch.int8), low + 128 * step
        product = (torch._int_mm(signed, self.rounded.T) * self.scales)[: rows.shape[0], : self.outputs]
        return (product * step + low * self.sums + self.offsets).to(x.dtype).view(*x.shape[:-1], self.outputs)
