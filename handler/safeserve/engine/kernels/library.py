"""Builds and loads the C files in this folder, for a CPU with AVX2 or AVX-512, and makes them operations of torch's."""

import base64
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safeserve.cache.store import VerdictStore

SHIMS: dict[Any, list[str]] = {}  # for AOTInductor: the C function behind each operation
_BUILD_SECONDS = 15  # below the supervisor's patience
_FLAGS = "-s -O2 -march=native -ffp-contract=fast -fno-math-errno -fopenmp -shared -fPIC -Wl,--no-as-needed"
_C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t", "float": "double"}

_operations = torch.library.Library("safeserve", "FRAGMENT")
_loaded: list[ctypes.CDLL] = []


def built(verdicts: VerdictStore | None) -> bytes:
    """It is small enough to be kept among the verdicts, whose key covers the compiler and the source."""
    if stored := verdicts and verdicts.read().get("kernel"):
        return base64.b64decode(stored)
    library = _build(os.environ.get("CXX") or "g++")
    if verdicts:
        verdicts.write("kernel", base64.b64encode(library).decode())
    return library


@functools.cache
def _build(compiler: str) -> bytes:
    """Takes about two seconds, since it reads none of torch's headers."""
    if not shutil.which(shlex.split(compiler)[0]):
        raise FileNotFoundError(f"No working C++ compiler found: {compiler}")
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "kernel.so")
        sources = [word for path in sorted(Path(__file__).parent.glob("*.c")) for word in ("-xc", str(path))]
        links = [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu"]
        command = [*shlex.split(compiler), *_FLAGS.split(), *sources, *links, "-o", str(library)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_BUILD_SECONDS)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{compiler} did not finish in {_BUILD_SECONDS} s") from None
        if done.returncode:
            raise OSError(f"{compiler} failed: {' '.join(done.stderr.decode(errors='replace').split())[-300:]}")
        return library.read_bytes()


def load(library: bytes) -> None:
    _loaded[:] = [_open(library)]


@functools.cache
def _open(library: bytes) -> ctypes.CDLL:
    """From memory, so that no later engine depends on a file or a compiler. Compiled models find it by its names."""
    descriptor = os.memfd_create("safeserve-kernel")
    os.write(descriptor, library)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL)


def call(name: str, tensors: list[torch.Tensor], *numbers: float) -> None:
    """The kernels trust their addresses: each tensor must be contiguous, and of the type and shape that they name."""
    arguments: list[Any] = [ctypes.c_void_p(each.data_ptr()) for each in tensors]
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
