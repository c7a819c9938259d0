"""Times rivals against each other, in a way that other processes on the same cores do not decide.

The kernel counts how long a thread has waited for a core, and that is taken off. With several threads it is not
enough, since the others spin while one waits, and which rival suffers more is chance. The race is then run on one.
"""

import contextlib
import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from safeserve.core.errors import Failure
from safeserve.engine.probing import Rejected
from safeserve.engine.threads import CoreWait

Calls = Sequence[Callable[[], object]]

_LEAST_TURNS, _MOST_TURNS, _SECONDS = 3, 15, 1.0
_WORTH_SWITCHING = 1.03
_TOLERATED = 0.1  # of a run's time, spent waiting for a core


class _Cores:
    """Once they were found busy, every later race of this process runs on one thread too, so that times compare."""

    shared = False


def race(*rivals: Calls) -> list[list[float]]:
    """Each rival's seconds for each of its calls. They take turns, and the best run of each counts."""
    if torch.get_num_threads() > 1 and not _Cores.shared:
        times = _best_times(rivals, _if_undisturbed)
        if not any(math.inf in each for each in times):
            return times
        _Cores.shared = True
    with _one_thread():
        return _best_times(rivals, _without_waiting)


def require_faster(eager: Calls, fast: Calls) -> float:
    return require_gain(speedup(*race(eager, fast)))


def require_gain(gain: float, to_beat: float = 1.0) -> float:
    if gain < _WORTH_SWITCHING * to_beat:
        verdict = "slower than" if gain < to_beat else "no faster than"
        rival = "eager" if to_beat == 1 else "the mode that serves"
        remedy = "This needs no action. To skip this attempt, leave the mode out of the compile setting."
        raise Rejected(Failure(f"{verdict} {rival}: it ran at {gain:.2f} times eager's speed", remedy))
    return gain


def speedup(before: list[float], after: list[float]) -> float:
    return round(math.prod(old / new for old, new in zip(before, after, strict=True)) ** (1 / len(before)), 2)


def _best_times(rivals: Sequence[Calls], stopwatch: Callable[[Callable[[], object]], float]) -> list[list[float]]:
    best = [[math.inf] * len(calls) for calls in rivals]
    began = time.perf_counter()
    for turn in range(_MOST_TURNS):
        if turn >= _LEAST_TURNS and time.perf_counter() - began > _SECONDS:
            break
        for column in range(len(rivals[0])):
            for times, calls in zip(best, rivals, strict=True):
                times[column] = min(times[column], stopwatch(calls[column]))
    return best


def _if_undisturbed(call: Callable[[], object]) -> float:
    (waited := CoreWait())()
    started = time.perf_counter()
    call()
    seconds = time.perf_counter() - started
    return seconds if waited() <= _TOLERATED * seconds else math.inf


def _without_waiting(call: Callable[[], object]) -> float:
    started, waited = time.perf_counter(), _own_wait()
    call()
    waited = _own_wait() - waited
    return max(time.perf_counter() - started - waited, 1e-9)


def _own_wait() -> float:
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Through OpenMP, which all our torch code shares. torch.compile would not run with another thread count."""
    openmp = ctypes.CDLL(None)
    if not hasattr(openmp, "omp_set_max_active_levels"):
        yield
        return
    before = openmp.omp_get_max_active_levels()
    openmp.omp_set_max_active_levels(0)
    try:
        yield
    finally:
        openmp.omp_set_max_active_levels(before)
