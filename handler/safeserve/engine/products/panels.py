"""Linear layers on kernel.c, for CPUs with AVX2.

torch has no product of 16-bit integers. They do two multiplications where float32 does one, from half the bytes.
"""

import base64
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from safeserve.core.cache import Verdicts

SOURCE = Path(__file__).with_name("kernel.c")
PANEL = 16
_BUILD_SECONDS = 15  # below the supervisor's patience
_FLAGS = "-xc -s -O2 -mavx2 -mfma -fno-math-errno -fopenmp -shared -fPIC -Wl,--no-as-needed"
_SHIM = (
    "AOTITorchError aoti_torch_cpu_panel_linear(AtenTensorHandle x, AtenTensorHandle weight, AtenTensorHandle scales, "
    "AtenTensorHandle bias, int64_t n, int64_t whole, AtenTensorHandle* out)"
)

_loaded: list[Any] = []


def built(verdicts: Verdicts | None) -> bytes:
    """It is small enough to be kept among the verdicts, whose key covers the compiler and the source."""
    if stored := verdicts and verdicts.read().get("kernel"):
        return base64.b64decode(stored)
    library = _build(os.environ.get("CXX") or "g++")
    if verdicts:
        verdicts.write("kernel", base64.b64encode(library).decode())
    return library


@functools.cache
def _build(compiler: str) -> bytes:
    """Takes about a second, since it reads none of torch's headers."""
    if not shutil.which(shlex.split(compiler)[0]):
        raise FileNotFoundError(f"No working C++ compiler found: {compiler}")
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "kernel.so")
        links = [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu"]
        command = [*shlex.split(compiler), *_FLAGS.split(), str(SOURCE), *links, "-o", str(library)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_BUILD_SECONDS)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{compiler} did not finish in {_BUILD_SECONDS} s") from None
        if done.returncode:
            raise OSError(f"{compiler} failed: {' '.join(done.stderr.decode(errors='replace').split())[-300:]}")
        return library.read_bytes()


@functools.cache
def load(library: bytes) -> None:
    """From memory, so that no later engine depends on a file or a compiler. Compiled models find it by its names."""
    descriptor = os.memfd_create("safeserve-kernel")
    os.write(descriptor, library)
    function = ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL).safeserve_linear
    function.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 5
    _loaded.append(function)


def _shape(x: torch.Tensor, weight: Any, scales: Any, bias: Any, n: int, whole: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], n))


def _run(x: torch.Tensor, weight: Any, scales: Any, bias: Any, n: int, whole: int) -> torch.Tensor:
    x, out = x.contiguous(), x.new_empty((x.shape[0], n))
    addresses = [each.data_ptr() for each in (x, weight, scales, bias, out)]
    if _loaded[-1](*addresses, x.shape[0], n, x.shape[1], whole, torch.get_num_threads()):
        raise MemoryError("out of memory")
    return out


_library = torch.library.Library("safeserve", "FRAGMENT")
_library.define("panel_linear(Tensor x, Tensor weight, Tensor scales, Tensor bias, int n, int whole) -> Tensor")
_library.impl("panel_linear", _run, "CPU")
_library.impl("panel_linear", _shape, "Meta")
_OPERATION = torch.ops.safeserve.panel_linear.default
SHIMS = {_OPERATION: [_SHIM]}


class PanelLinear(torch.nn.Module):
    weight = None  # T5 looks at it
    panels: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, whole: bool) -> None:
        """`weight` is [outputs, inputs]. With `whole`, it is rounded to 16-bit integers, and so is each input."""
        super().__init__()
        self.outputs, self.inputs, self.whole = *weight.shape, int(whole)
        padding = -self.outputs % PANEL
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
