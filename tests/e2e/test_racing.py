"""The race between modes, beside a process that keeps its core busy."""

import os
import subprocess
import sys

RACE = """
import os, sys, torch
from safeserve.engine.stock import racing

torch.set_num_threads(2)
small, large = torch.ones(40_000), torch.ones(4_000_000)

def eager():
    for _ in range(6):
        large.exp()

def fast():
    for _ in range(100):  # A sixth of the work, in many steps at which the threads wait for each other.
        small.exp()

fast()  # starts the second thread
for thread in os.listdir("/proc/self/task"):  # Left to itself, the kernel puts them together only now and then.
    os.sched_setaffinity(int(thread), [int(sys.argv[1])])
print(min(racing.require_faster([eager], [fast]) for _ in range(3)))
"""


def test_a_neighbour_does_not_decide_it():
    """No time is asserted, only the verdict on two rivals whose work differs sixfold."""
    core = min(os.sched_getaffinity(0))
    spin = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < 120: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as neighbour:
        try:
            subprocess.run([sys.executable, "-c", RACE, str(core)], check=True, timeout=300)
        finally:
            neighbour.kill()
