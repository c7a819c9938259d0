"""Compiles and runs a tiny kernel in a child process, where a crash or a hang costs nothing."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safeserve.core.errors import Failure
from safeserve.diagnostics import catalogue, remedies

MARK = "safeserve-canary "


def run(mode: str, device: str, environ: Mapping[str, str] = {}, seconds: float = 300) -> Failure | dict[str, Any]:
    """`device` is auto, cpu or like cuda:0. If all went well, returns what the child learned of torch."""
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *(path or "." for path in sys.path)])
    command = [sys.executable, "-m", "safeserve.tools.compile.canary_child", mode, device]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **environ, "PYTHONPATH": paths, "TORCHINDUCTOR_COMPILE_THREADS": "1"},
            start_new_session=True,
        ) as child,
    ):
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return Failure(f"it hung, and timed out after {seconds:g} s", remedies.LEAVE_OUT)
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with its compilers
        output.seek(0)
        text = output.read()
    if MARK not in text:
        return catalogue.diagnose_exit(code)
    report = json.loads(text.rpartition(MARK)[2].splitlines()[0])
    if "error" not in report:
        return report
    return catalogue.diagnose(report["error"], "Install torch again." if mode == "eager" else remedies.LEAVE_OUT)
