"""The plain install, with no compiler or Java on the path: its size, its starts, and its labels against setfit's."""

import functools
import os
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from setfit import SetFitModel

import harness
import rounds
from rounds import Lead

_LOAD = "import os, sys; from setfit import SetFitModel; SetFitModel.from_pretrained(sys.argv[1]); os._exit(0)"
_FIRST, _SECOND, _SETFIT, _PLAIN = "first start", "second start", "import setfit, and load", "plain handler"


def _install(venv: Path) -> dict[str, str]:
    """From the last commit, so that the kernels are built too. Returns the variables to run it with."""
    source, env = venv.with_name("source"), {"PATH": str(venv / "bin")}
    subprocess.run(["git", "clone", "-q", Path(__file__).parent.parent, source], check=True)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    began = time.perf_counter()
    subprocess.run(["pip", "install", "-q", "--no-cache-dir", source], env=os.environ | env, check=True)
    seconds, files = time.perf_counter() - began, [path for path in (venv / "lib").rglob("*") if path.is_file()]
    sizes = [sum(path.stat().st_size for path in files if path.suffix != left_out) for left_out in (".pyc", None)]
    row = [f"{seconds:.0f}", *(f"{size / 1e6:.0f}" for size in sizes)]
    rounds.print_table("pip install .", ["Seconds", "MB without bytecode", "MB with it"], [row])
    return env


def _until_it_answers(server: harness.Server, began: float, path: str = "/invocations") -> float:
    while server.post({"inputs": "my card"}, path).status != 200:
        if server.process.poll() is not None:
            raise SystemExit(server.log[-3000:])
        time.sleep(0.005)
    return time.perf_counter() - began


def plain(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    env = _install(home / "venv")

    def serve(cache: str) -> harness.Server:
        port = harness.free_port()
        flags = ["--port", port, "--cache-dir", home / cache]
        return harness.Server([home / "venv/bin/safeserve", "serve", options.setfit, *flags], port, home, env)

    def ours(warm: bool, turn: int) -> float:
        began = time.perf_counter()
        with serve("warm" if warm else f"cold{turn}") as server:
            return _until_it_answers(server, began)

    def setfit(_: int) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", _LOAD, options.setfit], check=True, capture_output=True)
        return time.perf_counter() - began

    def handler(turn: int) -> float:
        began = time.perf_counter()
        with harness.plain_setfit(options.setfit, home / f"plain{turn}", options.threads, 1, 1) as server:
            return _until_it_answers(server, began, "/predictions/plain")

    starts = {_FIRST: functools.partial(ours, False), _SECOND: functools.partial(ours, True)}
    times = rounds.interleave(starts | {_SETFIT: setfit, _PLAIN: handler}, min(options.rounds, 7))
    rows = [
        [
            name,
            *(f"{statistics.median(times[each]):.2f}" for each in (name, rival)),
            rival,
            rounds.lead("", times, name, [rival]),
        ]
        for name, rival in ((_FIRST, _SETFIT), (_SECOND, _PLAIN))
    ]
    rounds.print_table("From the command to the first answer", ["", "Seconds", "Theirs", "Against", "Lead"], rows)

    library = SetFitModel.from_pretrained(str(options.setfit))
    expected = library.predict_proba(texts, as_numpy=True)
    with serve("warm") as server:
        status = server.wait()
        replies = [server.post({"inputs": text, "top_k": None}).json() for text in texts]
    found = np.array(
        [[{each["label"]: each["score"] for each in reply}[label] for label in library.labels] for reply in replies]
    )
    differing = (found.argmax(axis=1) != expected.argmax(axis=1)).sum()
    row = [len(texts), status["precision"], status["proof"], differing, f"{np.abs(found - expected).max():.1g}"]
    rounds.print_table(
        "Against setfit", ["Texts", "Precision", "Proof", "Other labels", "Largest gap in a score"], [row]
    )
    return []
