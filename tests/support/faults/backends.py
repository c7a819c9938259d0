"""torch.compile backends that go wrong in the ways that real ones do."""

import ctypes
import os
import resource
import time

import torch


def _before_each_call(act):
    def backend(graph, _):
        def run(*args):
            act()
            return graph(*args)

        return run

    return backend


def _invalid_image():
    text = ctypes.c_char_p(b"device kernel image is invalid")
    if torch.cuda.is_available():  # The real driver gets a file that is no kernel, and says so in its own words.
        cuda = ctypes.CDLL("libcuda.so.1")
        cuda.cuGetErrorString(
            cuda.cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), b"\x7fELF" + bytes(4096)), ctypes.byref(text)
        )
    raise RuntimeError(f"Triton Error [CUDA]: {text.value.decode()}")


def _segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(1)


invalid_image = _before_each_call(_invalid_image)
segfault = _before_each_call(_segfault)
hang = _before_each_call(lambda: time.sleep(3600))
slow = _before_each_call(lambda: time.sleep(0.05))


def _wrong_when(condition):
    def backend(graph, _):
        def run(*args):
            return [each.roll(1, -1) if each.ndim > 1 and condition(each) else each for each in graph(*args)]

        return run

    return backend


wrong = _wrong_when(lambda _: True)
wrong_at_batch_1 = _wrong_when(lambda output: len(output) == 1)


def nothing(graph, _):
    return graph.forward


def breaks_in_service(graph, _):
    """Sound, until the variable BROKEN is set."""

    def run(*args):
        if os.environ.get("BROKEN"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return graph(*args)

    return run
