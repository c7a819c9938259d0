"""The CPUs and memory that this process may really use, container limits included."""

import functools
import math
import os
import platform
import re
from pathlib import Path

import psutil

from safeserve.core import extras

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_INSTRUCTIONS = re.compile(
    r"avx|amx|apx|s+se|fma|f16c|bmi|abm|adx|movbe|popcnt|gfni|xop|asimd|sve|sme$|bf16|i8mm|atomics"
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _fields(path: Path) -> dict[str, str]:
    try:
        pairs = (line.partition(":") for line in path.read_text().splitlines())
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in pairs}


def _groups(cgroup: Path, controller: str, membership: Path) -> list[Path]:
    """This process's control group and each one above it, in both versions of the interface. All their limits apply.

    In a container with a namespace of its own, the mount itself is the process's group.
    """
    found = [cgroup, cgroup / controller]
    for line in _words(membership):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount, own = cgroup / controller if controllers else cgroup, Path(path.lstrip("/"))
            found += [mount / each for each in (own, *own.parents)]
    return found


def cpu_limit(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups(cgroup, "cpu", membership):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():
                cpus = max(1, min(cpus, math.floor(int(quota) / int(period))))
    return cpus


def thread_count(asked: int, workers: int) -> int:
    """For one engine, from the settings of these names."""
    return asked or max(1, cpu_limit() // max(1, workers))


def free_memory(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> float:
    free: int = psutil.virtual_memory().available
    for group in _groups(cgroup, "memory", membership):
        for limit_name, used_name in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            # The page cache is left out of what is used: the kernel gives it up before it kills anything.
            limit, stat = _words(group / limit_name), _words(group / "memory.stat")
            if limit and limit[0].isdecimal() and used_name in stat:
                free = min(free, int(limit[0]) - int(stat[stat.index(used_name) + 1]))
    return free


def shares_cores() -> bool:
    """Whether each core runs two threads, each of which counts as a CPU."""
    return _words(Path("/sys/devices/system/cpu/smt/active")) == ["1"]


def expected_memory(weight_bytes: int) -> int:
    """For a model that has not been measured: its first engine, beside one that prepares a faster mode."""
    if not extras.has_torch():  # One engine does both.
        return 150 * 2**20 + 2 * weight_bytes
    return 600 * 2**20 + 3 * weight_bytes


def instruction_sets() -> list[str]:
    """The flags that a compiler may rely on. The others differ between like machines, with the kernel and microcode."""
    return [flag for flag in cpu_flags() if _INSTRUCTIONS.match(flag)]


def prefers_bfloat16() -> bool:
    """Whether torch should multiply bfloat16 matrices faster than int16 ones, with AMX or Arm's BFMMLA."""
    return bool({"amx_bf16", "bf16"} & set(cpu_flags()))


@functools.cache
def cpu_flags() -> list[str]:
    info = _fields(Path("/proc/cpuinfo"))
    return [platform.machine(), *sorted((info.get("flags") or info.get("Features") or "").split())]
