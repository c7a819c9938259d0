"""An engine gives up threads while other processes have the cores."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from safeserve.engine.threads import CoreWait, ThreadGovernor


def threads_in_use(most, free_cores_by_second):
    """The number of threads in each tenth of a second, on a machine where the threads beyond the free cores wait."""
    counts, waited = [], [0.0]
    in_use = [most]

    def read_wait():
        seconds, waited[0] = waited[0], 0.0
        return seconds

    governor = ThreadGovernor(most, in_use.append, read_wait)
    for tick in range(10 * len(free_cores_by_second)):
        waited[0] += 0.1 * (0.1 + 0.8 * max(0, in_use[-1] - free_cores_by_second[tick // 10]))
        governor.after_step(0.1)
        counts.append(in_use[-1])
    return counts


@pytest.mark.parametrize(("most", "free"), [(2, 1), (8, 7), (8, 3), (16, 1)])
def test_threads_give_way_to_other_processes_and_come_back(most, free):
    counts = threads_in_use(most, [most] * 5 + [free] * 60 + [most] * 15)
    assert set(counts[:50]) == set(counts[-50:]) == {most}
    assert sum(free - 1 <= count <= free for count in counts[50:650]) > 0.85 * 600


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="this kernel does not count the wait")
def test_the_wait_for_a_core_is_seen():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            (read_wait := CoreWait())()
            until = time.process_time() + 0.3
            while time.process_time() < until:
                pass
            waited = read_wait()
            rival.kill()
    finally:
        os.sched_setaffinity(0, allowed)
    assert waited > 0.05


def test_an_engine_keeps_to_its_share_and_takes_the_cores_back_afterwards():
    counts = []
    governor = ThreadGovernor(8, counts.append, lambda: 0.0)
    for share in (0.5, 0.01, 1):
        governor.limit_to(share)
        for _ in range(10):
            governor.after_step(0.1)
    assert counts == [4, 1, 8]
