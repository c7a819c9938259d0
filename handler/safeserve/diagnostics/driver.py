"""Asks NVIDIA's driver libraries about the machine, without initialising CUDA."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

_CUDA_ERROR_NOT_INITIALIZED = 3
_NVML_COMPUTEMODE_EXCLUSIVE_PROCESS = 3


class Gpu(NamedTuple):
    name: str
    sm: int
    exclusive: bool = False  # only one process at a time may use it
    free: float = math.inf  # bytes at the time of asking, where that is known


def _library(name: str, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, mode)
    except OSError:
        return None


@contextlib.contextmanager
def _nvml() -> Iterator[ctypes.CDLL | None]:
    nvml = _library("libnvidia-ml.so.1")
    if nvml is None or nvml.nvmlInit_v2() != 0:
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def gpus() -> list[Gpu]:
    """The GPUs that this process may use. NVML ignores CUDA_VISIBLE_DEVICES, so it is applied here."""
    found = []
    with _nvml() as nvml:
        count, major, minor = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int()
        handle, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
        if nvml is None or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) != 0:
            return []
        for index in range(count.value):
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0:
                nvml.nvmlDeviceGetName(handle, name, len(name))
                nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
                nvml.nvmlDeviceGetComputeMode(handle, ctypes.byref(sharing := ctypes.c_int()))
                exclusive = sharing.value == _NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
                memory = (ctypes.c_ulonglong * 3)()  # in all, free and used
                free = memory[1] if nvml.nvmlDeviceGetMemoryInfo(handle, memory) == 0 else math.inf
                sm = major.value * 10 + minor.value
                found.append(Gpu(name.value.decode(errors="replace"), sm, exclusive, free))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        if entry.isdecimal() and int(entry) < len(found):
            chosen.append(found[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            chosen += [each._replace(free=math.inf) for each in found[:1]]
        else:  # CUDA stops reading at the first entry that it cannot use.
            break
    return chosen


def version() -> str | None:
    with _nvml() as nvml:
        text = ctypes.create_string_buffer(80)
        return text.value.decode() if nvml and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0 else None


def cuda_version() -> str | None:
    """The newest CUDA that the driver runs. Unlike the driver's number, this reflects a compat library."""
    cuda, number = _library("libcuda.so.1"), ctypes.c_int()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(number)) != 0:
        return None
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def cuda_initialised() -> bool:
    """Whether anything in this process has called cuInit. If so, CUDA would not work in a fork of it."""
    cuda = _library("libcuda.so.1", os.RTLD_NOLOAD)
    return cuda is not None and cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
