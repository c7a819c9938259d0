"""Builds the kernels for every level of x86 and Arm, with the compiler that the package ziglang brings.

The libraries go beside their sources, where a wheel takes them from and an editable install finds them. They load
through ctypes and need only the C library, so one wheel suits every Python and CPU.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(str(Path(self.root, "handler/safeserve/engine/native/kernels/levels.py")))
        for stale in set(kernels["FOLDER"].glob("*.so")) - {level.library for level in kernels["LEVELS"]}:
            stale.unlink()
        sources = [path for path in kernels["SOURCES"] if path.suffix == ".c"]
        missing = [level for level in kernels["LEVELS"] if not level.library.exists()]
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda level: _compile(level, sources, scratch), missing))


def _compile(level: Any, sources: list[Path], scratch: str) -> None:
    draft = level.library.with_name(f"{level.name}.draft.so")  # An interrupted build must not pass for a whole one.
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
    command = [sys.executable, "-m", "ziglang", "cc", *level.arguments, *sources, "-o", draft]
    subprocess.run(command, env=os.environ | caches, check=True)
    draft.replace(level.library)
