"""Runs the cases on this machine's GPU, then each benchmark alone. The report is written again after each."""

import argparse
import concurrent.futures
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import race
import steps
from safeserve.core.errors import FatalError
from safeserve.engine.device import open_device

CASES = cases.NEED_TRITON | cases.WITHOUT_TRITON
BENCHMARKS = {"encoder-race": race.run, "generator-steps": steps.run}
_CASE_SECONDS = 340  # from its own start
_KEPT = ("mode", "precision", "attention", "graphs", "restarts", "attempts", "warnings", "figures")


def _run_here(name, folder):
    logging.basicConfig(level=logging.INFO)
    (model := folder / "model").mkdir()
    status = (CASES | BENCHMARKS)[name](model)
    (folder / "status.json").write_text(json.dumps(status))


def _run_apart(name):
    """In a process of its own, so that a crash or a hang costs one case. Its engines end with it."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Path(folder, "log").open("w") as log:
        try:
            command = [sys.executable, __file__, name, "--inside", folder]
            passed = not subprocess.run(command, stdout=log, stderr=log, timeout=_CASE_SECONDS).returncode
        except subprocess.TimeoutExpired:
            passed = False
            print("It ran out of time.", file=log, flush=True)
        status = json.loads(Path(folder, "status.json").read_text()) if passed else {}
        logged = Path(folder, "log").read_text(errors="replace")
    result = {"passed": passed, "seconds": round(time.monotonic() - began), "log": logged}
    result |= {key: status[key] for key in _KEPT if key in status}
    print(f"{'ok    ' if passed else 'FAILED'} {name} ({result['seconds']} s)", status.get("figures", ""), flush=True)
    return result, status.get("stack")


def main():
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only these, of: {', '.join(CASES | BENCHMARKS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.names or list(CASES | BENCHMARKS)
    if unknown := set(names) - {*CASES, *BENCHMARKS}:
        parser.error(f"there is no case named {min(unknown)}")
    if arguments.inside:
        return _run_here(names[0], arguments.inside)
    try:
        gpu = open_device("cuda", 0, str).gpu
    except FatalError as error:
        sys.exit(f"These tests need a GPU. {str(error).partition(' To serve')[0]}")

    report = {"format": 2, "gpu": gpu.name, "stack": None, "unfinished": list(names), "results": {}}

    def note(name, result, stack):
        report["results"][name], report["stack"] = result, report["stack"] or stack
        report["unfinished"].remove(name)
        arguments.report.write_text(json.dumps(report, indent=1))

    with concurrent.futures.ThreadPoolExecutor(max(1, min(8, len(os.sched_getaffinity(0)) // 2))) as pool:
        running = {pool.submit(_run_apart, name): name for name in names if name in CASES}
        for done in concurrent.futures.as_completed(running):
            note(running[done], *done.result())
    for name in filter(BENCHMARKS.__contains__, names):
        note(name, *_run_apart(name))

    failed = [name for name, result in report["results"].items() if not result["passed"]]
    print(f"{len(names) - len(failed)} of {len(names)} passed on the {gpu.name}. The report is {arguments.report}.")
    if failed:
        print("To run the others again: scripts/test-gpu", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
