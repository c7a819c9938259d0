"""Makes the kernels operations of torch's, which run on its threads and which a compiled model can call."""

import base64
import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safeserve.cache.store import VerdictStore
from safeserve.engine.native.kernels import build

SHIMS: dict[Any, list[str]] = {}  # for AOTInductor: the C function behind each operation
_BUILD_SECONDS = 15  # below the supervisor's patience
_C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t", "float": "double"}

_operations = torch.library.Library("safeserve", "FRAGMENT")
_loaded: list[ctypes.CDLL] = []


def built(verdicts: VerdictStore | None) -> bytes:
    """It is small enough to be kept among the verdicts, whose key covers the compiler and the source."""
    if stored := verdicts and verdicts.read().get("kernel"):
        return base64.b64decode(stored)
    library = _build(build.compiler())
    if verdicts:
        verdicts.write("kernel", base64.b64encode(library).decode())
    return library


def _build(compiler: str) -> bytes:
    links = (f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu")
    options = "-march=native -fopenmp -Wl,--no-as-needed -Wl,-Bsymbolic"
    return build.build(compiler, options, *links, seconds=_BUILD_SECONDS)


def load(library: bytes) -> None:
    _loaded[:] = [build.open_library(library, ctypes.RTLD_GLOBAL)]  # Compiled models find it by its names.


def call(name: str, tensors: list[torch.Tensor | None], *numbers: float) -> None:
    """The kernels trust their addresses: each tensor must be contiguous, and of the type and shape that they name."""
    arguments: list[Any] = [None if each is None else ctypes.c_void_p(each.data_ptr()) for each in tensors]
    arguments += [ctypes.c_double(each) if isinstance(each, float) else ctypes.c_int64(each) for each in numbers]
    if getattr(_loaded[0], f"safeserve_{name}")(*arguments, ctypes.c_int64(torch.get_num_threads())):
        raise MemoryError("out of memory")


def ran_out_of_memory(error: RuntimeError) -> bool:
    """Compiled code names only the call that failed, and ours fail for no other reason."""
    return any(f"aoti_torch_cpu_{made.overloadpacket.__name__}(" in str(error) for made in SHIMS)


def operation(name: str, arguments: str, run: Callable[..., torch.Tensor], shape: Callable[..., torch.Tensor]) -> Any:
    _operations.define(f"{name}({arguments}) -> Tensor")
    _operations.impl(name, run, "CPU")
    _operations.impl(name, shape, "Meta")
    made = getattr(torch.ops.safeserve, name).default
    in_c = ", ".join(_C_TYPES[each.split()[0]] for each in arguments.split(","))
    SHIMS[made] = [f"AOTITorchError aoti_torch_cpu_{name}({in_c}, AtenTensorHandle*)"]
    return made
