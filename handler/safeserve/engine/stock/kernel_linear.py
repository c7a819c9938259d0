"""A torch module for a linear layer in int16 or int8 on a CPU, which calls the same kernel as the mode native does."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.library import Kernels
from safeserve.engine.native.kernels.panels import Quantized

_loaded: list[Kernels] = []


def use(library: Path) -> None:
    """Before a layer runs."""
    _loaded[:] = [_on_torchs_threads(library)]


@functools.cache
def _on_torchs_threads(library: Path) -> Kernels:
    kernels = Kernels(library)
    kernels.share_threads_with(ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")))
    return kernels


def _shape(x: Tensor, weight: Tensor, columns: Tensor, balance: Tensor | None, outputs: int, depth: int) -> Tensor:
    return x.new_empty((x.shape[0], outputs))


def _run(x: Tensor, weight: Tensor, columns: Tensor, balance: Tensor | None, outputs: int, depth: int) -> Tensor:
    x, out = x.contiguous(), x.new_empty((len(x), outputs))
    addresses = (None if each is None else each.data_ptr() for each in (x, None, weight, columns, balance, out))
    if _loaded[0].linear(*addresses, len(x), outputs, x.shape[1], depth, 0, torch.get_num_threads()):
        raise MemoryError("out of memory")
    return out


# As an operation of torch's, it can be a part of a compiled model.
_operations = torch.library.Library("safeserve", "FRAGMENT")
_operations.define("linear(Tensor x, Tensor weight, Tensor columns, Tensor? balance, int outputs, int depth) -> Tensor")
_operations.impl("linear", _run, "CPU")
_operations.impl("linear", _shape, "Meta")


class KernelLinear(torch.nn.Module):
    weight = None  # T5 looks at it
    panels: Tensor
    columns: Tensor
    balance: Tensor | None

    def __init__(self, layer: Quantized) -> None:
        super().__init__()
        self.outputs, self.inputs = layer.weight.shape
        self.depth = 4 // layer.weight.itemsize
        for name, array in zip(("panels", "columns"), panels.lay_out(layer), strict=True):
            given = torch.from_numpy(array)
            self.register_buffer(name, Device().zeros(array.shape, given.dtype).copy_(given))
        self.register_buffer("balance", None if layer.balance is None else torch.tensor(layer.balance))

    def forward(self, x: Tensor) -> Tensor:
        # The kernel trusts its addresses, so a wrong width or type must stop here.
        rows = x.reshape(-1, self.inputs).float()
        out = torch.ops.safeserve.linear(rows, self.panels, self.columns, self.balance, self.outputs, self.depth)
        return out.view(*x.shape[:-1], self.outputs).to(x.dtype)
