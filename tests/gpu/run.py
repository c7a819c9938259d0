"""Runs the cases on this machine's GPU, then the benchmark alone, and writes one report."""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import race
from safeserve.core.errors import FatalError
from safeserve.engine.device import open_device

CASES = cases.NEED_TRITON | cases.WITHOUT_TRITON
BENCHMARK = "benchmark"
_CASES_SECONDS, _BENCHMARK_SECONDS = 350, 100  # With the start, that is under 8 minutes.
_KEPT = ("mode", "precision", "restarts", "attempts", "figures")


def _run_here(name, folder):
    (model := folder / "model").mkdir()
    status = race.run(model, open_device("cuda", 0, str).target) if name == BENCHMARK else CASES[name](model)
    (folder / "status.json").write_text(json.dumps(status))


def _run_apart(name, deadline):
    """In a process of its own, so that a crash or a hang costs one case. Its engines end with it."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Path(folder, "log").open("w") as log:
        try:
            command = [sys.executable, __file__, name, "--inside", folder]
            passed = not subprocess.run(command, stdout=log, stderr=log, timeout=max(0, deadline - began)).returncode
        except subprocess.TimeoutExpired:
            passed = False
            print("It ran out of time.", file=log, flush=True)
        status = json.loads(Path(folder, "status.json").read_text()) if passed else {}
        end = None if passed else Path(folder, "log").read_text(errors="replace")[-3000:]
    result = {"passed": passed, "seconds": round(time.monotonic() - began), "log": end}
    result |= {key: status[key] for key in _KEPT if key in status}
    print(f"{'ok    ' if passed else 'FAILED'} {name} ({result['seconds']} s)", status.get("figures", ""), flush=True)
    return result, status.get("stack")


def main():
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only these, of: {', '.join([*CASES, BENCHMARK])}")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.names or [*CASES, BENCHMARK]
    if unknown := set(names) - {*CASES, BENCHMARK}:
        parser.error(f"there is no case named {min(unknown)}")
    if arguments.inside:
        return _run_here(names[0], arguments.inside)
    try:
        gpu = open_device("cuda", 0, str).gpu
    except FatalError as error:
        sys.exit(f"These tests need a GPU. {str(error).partition(' To serve')[0]}")

    deadline = time.monotonic() + _CASES_SECONDS
    with concurrent.futures.ThreadPoolExecutor(min(6, len(os.sched_getaffinity(0)))) as pool:
        running = {name: pool.submit(_run_apart, name, deadline) for name in names if name != BENCHMARK}
    done = {name: future.result() for name, future in running.items()}
    if BENCHMARK in names:
        done[BENCHMARK] = _run_apart(BENCHMARK, time.monotonic() + _BENCHMARK_SECONDS)

    results = {name: result for name, (result, _) in done.items()}
    stack = next((stack for _, stack in done.values() if stack), None)
    report = {"format": 1, "gpu": gpu.name, "stack": stack, "results": results}
    arguments.report.write_text(json.dumps(report, indent=1))
    failed = sum(not each["passed"] for each in results.values())
    print(f"{len(results) - failed} passed and {failed} failed on the {gpu.name}. The report is {arguments.report}.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
