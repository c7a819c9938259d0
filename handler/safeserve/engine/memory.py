"""What an engine asks of glibc's allocator. With another C library these do nothing."""

import ctypes
import gc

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
