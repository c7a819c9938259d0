"""The race between modes, beside processes that keep every core busy."""

import os
import subprocess
import sys

RACE = """
import torch
from safeserve.engine import probing

torch.set_num_threads(2)
small, large = torch.ones(40_000), torch.ones(4_000_000)

def eager():
    for _ in range(6):
        large.exp()

def fast():
    for _ in range(100):  # A sixth of the work, in many steps at which the threads wait for each other.
        small.exp()

print(min(probing.require_faster([eager], [fast]) for _ in range(3)))
"""


def test_a_neighbour_does_not_decide_it():
    """No time is asserted, only the verdict on two rivals whose work differs sixfold."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    pin = f"import os; os.sched_setaffinity(0, {cores})\n"
    spin = pin + "import time\nwhile time.process_time() < 120: pass"
    neighbours = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(4)]
    try:
        subprocess.run([sys.executable, "-c", pin + RACE], check=True, timeout=300)
    finally:
        for each in neighbours:
            each.kill()
            each.wait()
