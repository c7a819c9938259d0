"""Decides whether bytes.h or winograd.h does the integer products on this CPU. The numbers are the same either way."""

import faulthandler
import functools
import os
import time

import numpy as np

from safeserve.core import machine
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.layout import empty
from safeserve.engine.native.kernels.library import Kernels

_ROWS, _OUTPUTS, _INPUTS = 160, 512, 384


@functools.cache
def use_if_faster(kernels: Kernels) -> int:
    """Returns the depths that use it, as a sum. It is tried in a child, so one that faults is merely left out."""
    # winograd.h needs a core's idle adders. Beside a busy second thread it is slower, which a timing now may not show.
    if "sse4a" in machine.cpu_flags() and machine.shares_cores():
        return 0
    if not (offered := kernels.use_variant(2 + 4)):
        return 0
    if (child := os.fork()) == 0:
        depths = 0
        try:
            faulthandler.disable()
            depths = sum(depth for depth in (2, 4) if depth & offered and _is_right_and_faster(kernels, depth))
        finally:
            os._exit(depths)
    return kernels.use_variant(max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _is_right_and_faster(kernels: Kernels, depth: int) -> bool:
    numbers = np.sin(np.arange((_ROWS + _OUTPUTS) * _INPUTS, dtype=np.float32))  # numpy.random is slow to import.
    x, weight = np.split(numbers.reshape(-1, _INPUTS), [_ROWS])
    bias = weight[:, 0].copy()
    layer = panels.in_int16(weight, bias) if depth == 2 else panels.in_int8(weight, bias, x)
    outputs, seconds = np.zeros((2, _ROWS, _OUTPUTS), np.float32), [np.inf, np.inf]
    laid_out, columns = panels.lay_out(layer)
    aligned = empty(_OUTPUTS, _INPUTS // depth)[0].view(np.int32)  # as a model's weights are
    aligned[:] = laid_out.reshape(aligned.shape)
    arrays = (x, None, aligned, columns, layer.balance)
    for turn in range(12):
        used = turn % 2
        kernels.use_variant(depth * used)
        addresses = [None if each is None else each.ctypes.data for each in (*arrays, outputs[used])]
        began = time.perf_counter()
        kernels.linear(*addresses, _ROWS, _OUTPUTS, _INPUTS, depth, 0, 1)
        seconds[used] = min(seconds[used], time.perf_counter() - began)
    return np.array_equal(*outputs) and seconds[1] < seconds[0]
