"""The CPU as a device, for code that has no torch. device.py adds torch's tensors, and the GPU."""

import math

import numpy as np
from numpy.typing import NDArray

from safeserve.core import machine
from safeserve.ipc.messages import GpuUsage

_CACHE_LINE = 64  # bytes


class Cpu:
    name = "cpu"
    batch_tokens = 1024  # matrix multiplication is at full speed by here, and more only spills the CPU cache
    idle_cache_tokens: float = 16_384  # of prefixes that nobody is using: other models could use that memory

    def free_memory(self, every_gpu: bool = False) -> float:
        return machine.free_memory()

    def release_memory(self) -> None:
        """Gives back what a failed step left reserved."""

    def usage(self) -> GpuUsage | None:
        return None

    def usable(self) -> bool:
        return True


def zero_bytes(count: int) -> NDArray[np.uint8]:
    """They take memory only where they are written, and in huge pages, which are quicker to read through."""
    block = np.zeros(count + _CACHE_LINE, dtype=np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return block[start : start + count]


def zero_floats(shape: tuple[int, ...]) -> NDArray[np.float32]:
    return zero_bytes(4 * math.prod(shape)).view(np.float32).reshape(shape)
