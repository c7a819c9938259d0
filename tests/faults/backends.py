"""torch.compile backends that go wrong in the ways that real ones do."""

import ctypes
import os
import resource
import time
from pathlib import Path

import torch


def _before_each_call(act):
    def backend(graph, _):
        def run(*args):
            act()
            return graph(*args)

        return run

    return backend


def _invalid_image():
    raise RuntimeError("Triton Error [CUDA]: device kernel image is invalid")


def _segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(1)


def _spin():
    while True:
        pass


invalid_image = _before_each_call(_invalid_image)
segfault = _before_each_call(_segfault)
hang = _before_each_call(lambda: time.sleep(3600))
spin = _before_each_call(_spin)
slow = _before_each_call(lambda: time.sleep(0.05))


def _wrong_when(condition):
    def backend(graph, _):
        def run(*args):
            return [each.roll(1, -1) if each.ndim == 3 and condition(each) else each for each in graph(*args)]

        return run

    return backend


wrong = _wrong_when(lambda _: True)
wrong_at_batch_1 = _wrong_when(lambda states: len(states) == 1)


def nothing(graph, _):
    return graph.forward


def breaks_in_service(graph, _):
    """Sound and quick, until the file that BREAK_WHEN names appears."""
    trigger = Path(os.environ["BREAK_WHEN"])

    def run(*args):
        if trigger.exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        with torch.no_grad():
            return graph(*args)

    return run
