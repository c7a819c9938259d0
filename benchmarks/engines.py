"""An engine in the mode native against an eager one: its start, its replacement, its memory and its threads."""

import contextlib
import functools
import os
import random
import signal
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import psutil

import encoders
import harness
import rounds
from rounds import Lead, Rival
from safeserve.checkpoint import hub
from safeserve.core.jobs import Job, Result
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor


@contextlib.contextmanager
def _started(options: Namespace, cache: Path, *modes: str) -> Iterator[Supervisor]:
    """It has answered a request."""
    settings = Settings(threads=options.threads, cache_dir=str(cache), compile=modes)
    with contextlib.closing(Supervisor(ModelSpec(options.setfit, settings))) as supervisor:
        supervisor.wait_until_ready()
        yield supervisor


def _settle(supervisor: Supervisor) -> None:
    harness.wait_for(lambda: supervisor.status()["settled"], 900, "the ladder")


def starts_and_memory(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    def start(cache: Path | None, modes: tuple[str, ...], turn: int) -> float:
        began = time.perf_counter()
        with _started(options, cache or home / f"empty{turn}", *modes) as supervisor:
            _settle(supervisor)
            return time.perf_counter() - began

    starts = {
        "eager, with a warm cache": functools.partial(start, home / "warm", ("eager",)),
        "native, with a warm cache": functools.partial(start, home / "warm", ()),
        "native, with an empty cache": functools.partial(start, None, ()),
    }
    times = rounds.interleave(starts, min(options.rounds, 5))
    rows = [
        [name, f"{statistics.median(each):.2f}", rounds.lead("", times, "eager, with a warm cache", [name])]
        for name, each in times.items()
    ]
    rounds.print_table("From no process to serving in this mode", ["", "Seconds", "Times eager's"], rows)

    rows = []
    for modes in ((), ("aot",)):
        with _started(options, home / "warm", *modes) as supervisor:
            _settle(supervisor)
            _answer_all(supervisor, texts)
            memory = sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)) / 1e6
            mode, pauses = supervisor.status()["mode"], [_pause(supervisor, texts) for _ in range(5)]
        rows.append([mode, f"{memory:.0f}", f"{statistics.median(pauses):.2f}", f"{max(pauses):.2f}"])
    header = ["", "MB, with the fork server", "Pause after a kill, s", "Longest of 5"]
    rounds.print_table("A settled engine", header, rows)
    return []


def _answer_all(supervisor: Supervisor, texts: list[str]) -> float:
    """Returns when the first answer came."""
    waiting, times = set(supervisor.submit([Job([text], [ClassifyOptions()]) for text in texts])), []
    while waiting:
        outcomes = supervisor.collect(dict.fromkeys(waiting))
        if not all(isinstance(each, Result) for each in outcomes.values()):
            raise SystemExit(f"a request was lost: {outcomes}")
        waiting -= outcomes.keys()
        times.append(time.perf_counter())
    return times[0]


def _pause(supervisor: Supervisor, texts: list[str]) -> float:
    """From the kill to the first answer, with 16 requests waiting."""
    _settle(supervisor)
    began = time.perf_counter()
    os.kill(supervisor.status()["engine_pid"], signal.SIGKILL)
    return _answer_all(supervisor, texts[:16]) - began


def two_threads(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    rows = []
    for name, model, count, joined in (
        ("MiniLM", hub.download("sentence-transformers/all-MiniLM-L6-v2"), 32, 1),
        ("bert-base", encoders.with_mean_pooling("google-bert/bert-base-uncased", home), 4, 9),
    ):
        with contextlib.ExitStack() as stack:

            def seconds(rival: Rival, turn: int, count: int = count, joined: int = joined) -> float:
                rng = random.Random(turn)
                return sum(
                    rival([" ".join(rng.sample(texts, joined)) for _ in range(count)], count)[0] for _ in range(3)
                )

            rivals = {each: Rival("safeserve:auto", model, each, home) for each in (1, 2)}
            for rival in rivals.values():
                stack.callback(rival.close)
            runs = {str(each): functools.partial(seconds, rival) for each, rival in rivals.items()}
            rows.append([name, count, rounds.lead("", rounds.interleave(runs, options.rounds), "2", ["1"])])
    rounds.print_table("Two threads against one", ["Model", "Texts in a batch", "Lead"], rows)
    return []
