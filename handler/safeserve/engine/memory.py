"""Where an engine's weights live, and what it asks of glibc's allocator, if that is its C library."""

import ctypes
import gc
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_LIBRARY = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_BLOCK = 128 << 20, 32 << 20


def keep_freed_blocks() -> None:
    """Otherwise each layer's tensors go back to the kernel, and faulting them in again takes a tenth of a step."""
    if tune := getattr(_LIBRARY, "mallopt", None):
        tune(_TRIM_THRESHOLD, _KEPT_BYTES)
        tune(_MMAP_THRESHOLD, _LARGEST_BLOCK)


def give_back() -> None:
    """What loading and probing have freed."""
    gc.collect()
    if trim := getattr(_LIBRARY, "malloc_trim", None):
        trim(0)


def detach_from_files(model: "torch.nn.Module") -> None:
    """transformers maps the weights' file into memory, so writing over that file would change a running model."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()
