"""Linear layers on torch's 8-bit products: oneDNN's on a CPU, and cuBLAS's on a GPU.

Each output's weights have a scale of their own, and so has each token's input, which is what keeps the accuracy.
"""

import torch
from torch.nn import functional

from safeserve.core import machine

_LEAST_ROWS = 17  # cuBLAS takes no fewer


class Int8Linear(torch.nn.Module):
    weight = None  # T5 looks at it
    rounded: torch.Tensor
    scales: torch.Tensor
    sums: torch.Tensor
    offsets: torch.Tensor
    zeros: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, on_gpu: bool) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__()
        self.outputs, self.on_gpu = len(weight), on_gpu
        weight = functional.pad(weight.float(), (0, 0, 0, -self.outputs % 8 * on_gpu))
        # Without VNNI, x86 adds two products in 16 bits, where full weights would overflow.
        flags = set(machine.cpu_flags())
        top = 63 if not on_gpu and "avx2" in flags and not {"avx512_vnni", "avx_vnni"} & flags else 127
        scales = weight.abs().amax(1).clamp(min=1e-30) / top
        rounded = (weight / scales[:, None]).round_()
        self.register_buffer("scales", scales)
        self.register_buffer("sums", (rounded.sum(1) * scales)[: self.outputs])
        self.register_buffer("offsets", weight.new_zeros(self.outputs) if bias is None else bias.float())
        self.register_buffer("zeros", torch.zeros_like(scales, dtype=torch.long))
        rounded = rounded.to(torch.int8).contiguous()
        self.register_buffer("rounded", rounded if on_gpu else torch.ops.onednn.qlinear_prepack(rounded, None))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).float()
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low).clamp(min=1e-30) / 255
        levels = ((rows - low) / step).round()  # 0 to 255
        if self.on_gpu:
            signed, low = functional.pad(levels - 128, (0, 0, 0, _LEAST_ROWS)).to(torch.int8), low + 128 * step
            product = (torch._int_mm(signed, self.rounded.T) * self.scales)[: len(rows), : self.outputs]
        else:
            product = torch.ops.onednn.qlinear_pointwise(
                levels.to(torch.uint8), 1.0, 0, self.rounded, self.scales, self.zeros, None, 1.0, 0, torch.float32,
                "none", [], "",
            )  # fmt: skip
        return (product * step + low * self.sums + self.offsets).to(x.dtype).view(*x.shape[:-1], self.outputs)
