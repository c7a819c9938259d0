"""Linear layers quantized to 8 bits, which run on oneDNN on a CPU and on cuBLAS on a GPU."""

import weakref
from typing import ClassVar

import torch
from torch.nn import functional

from safeserve.engine.native.kernels import panels
from safeserve.engine.stock.on_kernels.linear import KernelLinear, as_arrays

_LEAST_ROWS = 17  # cuBLAS takes no fewer


class _Packed:
    """Weights in oneDNN's layout, which a compiler cannot hold. So compiled code asks for them by number."""

    by_number: "ClassVar[weakref.WeakValueDictionary[int, _Packed]]" = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(self, rounded: torch.Tensor, scales: torch.Tensor, number: int) -> None:
        self.parts = (torch.ops.onednn.qlinear_prepack(rounded, None), scales, torch.zeros_like(scales).long(), None)
        self.by_number[number] = self

    def __deepcopy__(self, _: object) -> "_Packed":
        return self


def _product(levels: torch.Tensor, number: int, outputs: int) -> torch.Tensor:
    parts = _Packed.by_number[number].parts
    return torch.ops.onednn.qlinear_pointwise(
        levels.contiguous(), 1.0, 0, *parts, 1.0, 0, torch.float32, "none", [], ""
    )


_library = torch.library.Library("safeserve", "FRAGMENT")
_library.define("int8_product(Tensor levels, int number, int outputs) -> Tensor")
_library.impl("int8_product", _product, "CPU")
_library.impl("int8_product", lambda x, _, outputs: x.new_empty((x.shape[0], outputs), dtype=torch.float32), "Meta")


class Int8Linear(torch.nn.Module):
    weight = None  # T5 looks at it
    gains: torch.Tensor
    shifts: torch.Tensor
    rounded: torch.Tensor
    scales: torch.Tensor
    sums: torch.Tensor
    offsets: torch.Tensor

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, seen: torch.Tensor, number: int, on_gpu: bool
    ) -> None:
        """`weight` is [outputs, inputs], and `seen` is [tokens, inputs], from ordinary texts."""
        super().__init__()
        self.outputs, self.number, self.on_gpu = len(weight), number, on_gpu
        self.on_kernels: KernelLinear | None = None
        layer = panels.in_int8(*as_arrays(weight, bias), seen.float().cpu().numpy(), on_gpu)
        rounded, scales, offsets, balance = (torch.tensor(each, device=weight.device) for each in layer)
        self.register_buffer("gains", balance[0].clone())
        self.register_buffer("shifts", balance[1].clone())
        self.register_buffer("offsets", offsets)
        self.register_buffer("sums", rounded.sum(1) * scales)
        padding = -self.outputs % 8 if on_gpu else 0
        self.register_buffer("scales", functional.pad(scales, (0, padding)))
        if on_gpu:
            self.register_buffer("rounded", functional.pad(rounded, (0, 0, 0, padding)).contiguous())
        else:
            self.packed = _Packed(rounded.contiguous(), scales, number)

    def use_kernels(self) -> None:
        """Compiled code reaches oneDNN only through Python, which costs a lone text more than the arithmetic does."""
        if not panels.library_has_faster_int8():
            parts = (self.packed.parts[0].to_dense().T, self.scales, self.offsets)
            self.on_kernels = KernelLinear(panels.Quantized(*(each.numpy() for each in parts)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).float() * self.gains + self.shifts
        if self.on_kernels:
            return self.on_kernels(rows).to(x.dtype).view(*x.shape[:-1], self.outputs)
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low).clamp(min=1e-30) / 255
        levels = ((rows - low) / step).round()  # 0 to 255
        if self.on_gpu:
            signed, low = functional.pad(levels - 128, (0, 0, 0, _LEAST_ROWS)).to(torch.int8), low + 128 * step
            product = (torch._int_mm(signed, self.rounded.T) * self.scales)[: rows.shape[0], : self.outputs]
        else:
            product = torch.ops.safeserve.int8_product(levels.to(torch.uint8), self.number, self.outputs)
        return (product * step + low * self.sums + self.offsets).to(x.dtype).view(*x.shape[:-1], self.outputs)
