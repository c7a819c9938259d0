"""The built-in server: its rate against TorchServe and the bare engine, its start, its memory, and fifty models."""

import contextlib
import functools
import json
import random
import shutil
import statistics
import threading
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import drill
import harness
import rounds
from harness import free_port
from rounds import Lead
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor

_SECONDS, _MODELS = 2, 50
_BUILTIN, _TORCHSERVE, _BARE = "built-in server", "TorchServe", "bare engine"


def _served(server: harness.Server, texts: list[str], clients: int, turn: int) -> float:
    """Seconds for each request."""
    with harness.load(server.port, clients, random.Random(turn).sample(texts, len(texts))) as calls:
        time.sleep(_SECONDS * (1 if turn else 3))  # The first round warms the JVM.
    if failed := [call.response for call in calls if call.response.status != 200]:
        raise SystemExit(f"{len(failed)} requests failed, such as {failed[0]}")
    return (max(call.ended for call in calls) - min(call.started for call in calls)) / len(calls)


def _bare(supervisor: Supervisor, texts: list[str], clients: int, turn: int) -> float:
    """The same closed loop, with no HTTP, parsing or rendering."""
    jobs = (Job([text], [ClassifyOptions()]) for text in random.Random(turn).choices(texts, k=10**5))
    waiting, answered, began = set[int](), 0, time.monotonic()
    while time.monotonic() - began < _SECONDS:
        waiting.update(supervisor.submit([next(jobs) for _ in range(clients - len(waiting))]))
        done = supervisor.collect(dict.fromkeys(waiting))
        waiting, answered = waiting - done.keys(), answered + len(done)
    seconds = (time.monotonic() - began) / answered
    for number in waiting:
        supervisor.cancel(number)
    return seconds


def rate(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    with contextlib.ExitStack() as stack:
        runs, memory = {}, {}
        for name, host in ((_BUILTIN, "builtin"), (_TORCHSERVE, "torchserve")):
            flags = (f"--server={host}", f"--threads={options.threads}")
            server = stack.enter_context(harness.safeserve(options.setfit, home / host, *flags))
            mode, runs[name], memory[name] = (
                server.wait(settled=True)["mode"],
                functools.partial(_served, server),
                server.memory,
            )
        supervisor = Supervisor(ModelSpec(options.setfit, Settings(threads=options.threads)))
        stack.callback(supervisor.close)
        harness.wait_for(lambda: supervisor.status()["settled"], 900, "the ladder")
        runs[_BARE] = functools.partial(_bare, supervisor)
        times = {
            clients: rounds.interleave(
                {name: functools.partial(run, texts, clients) for name, run in runs.items()}, options.rounds
            )
            for clients in (1, 16)
        }
        rows = [
            [
                name,
                *(
                    f"{1 / statistics.median(each[name]):.0f}; {rounds.lead('', each, _BUILTIN, [name])}"
                    for each in times.values()
                ),
                f"{memory[name]()[1]:.0f}" if name in memory else "",
            ]
            for name in runs
        ]
    rounds.print_table(
        f"SetFit in {mode}: requests/s; the built-in server's lead", ["", "1 client", "16 clients", "MB"], rows
    )
    return []


@contextlib.contextmanager
def _peak_memory(server: harness.Server, every: float = 0.1) -> Iterator[list[float]]:
    """Megabytes of all its processes, sampled every so many seconds."""
    samples, stop = [server.memory()[1]], threading.Event()

    def sample() -> None:
        while not stop.wait(every):
            samples.append(server.memory()[1])

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        stop.set()
        sampler.join()


def burst(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """120 bodies of 6 MB at once, while one caller asks for a text at a time and another pings."""
    shapes = {
        "50 long texts": ["my card " * 15_000] * 50,
        "2,000 tickets, padded": [text.ljust(2996) for text in texts[:2000]],
    }
    rows = []
    with harness.safeserve(options.setfit, home, "--server=builtin") as server:
        server.wait(settled=True)
        for name, inputs in shapes.items():
            body = json.dumps({"inputs": inputs}).encode()
            expected = [each["label"] for each in server.post(body).json()]
            with (
                _peak_memory(server) as memory,
                harness.load(server.port, 1, texts) as others,
                harness.load(server.port, 1, texts, path="/ping") as pings,
            ):
                replies = drill.burst(server.port, 120, body)
            answered = [reply for reply in replies if reply.status == 200]
            wrong = sum([each["label"] for each in reply.json()] != expected for reply in answered)
            wrong += sum(call.response.status != 200 for call in others + pings)
            waits = [f"{max(call.ended - call.started for call in calls):.2f}" for calls in (others, pings)]
            rows.append([name, dict(Counter(reply.status for reply in replies)), wrong, f"{max(memory):.0f}", *waits])
    header = ["Each body", "Statuses", "Wrong or lost", "Peak MB", "Slowest small request, s", "Slowest ping, s"]
    rounds.print_table("120 bodies of 6 MB at once", header, rows)
    return []


def _with_other_weights(source: Path, target: Path, seed: int) -> None:
    shutil.copytree(source, target)
    weights, rng = load_file(target / "model.safetensors"), np.random.default_rng(seed)
    noisy = {
        name: each * (1 + 0.01 * rng.standard_normal(each.shape, dtype=np.float32)) for name, each in weights.items()
    }
    save_file(noisy, target / "model.safetensors", {"format": "pt"})


def many_models(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """Each is asked for in turn, three times over. That takes 10 GB of disk, and the first round several minutes."""
    names, port = [f"m{place:02}" for place in range(_MODELS)], free_port()
    for seed, name in enumerate(names):
        _with_other_weights(options.setfit, home / "store" / name, seed)
    flags = ["--model-store=store", "--memory-limit=4GB", f"--cache-dir={home}/cache", f"--port={port}"]
    waits: dict[str, list[float]] = {}
    scores: dict[str, list[float]] = {}
    with harness.Server([harness.BIN / "safeserve", "serve", *flags], port, home) as server:
        harness.wait_for(lambda: server.get("/ping").status == 200, 300, "the first model")

        def see_first(name: str) -> None:
            harness.wait_for(lambda: server.post({"inputs": texts[0]}, f"/predictions/{name}").status == 200, 600, name)
            harness.wait_for(lambda: server.get(f"/v1/models/{name}").json()["status"]["settled"], 300, name)

        with _peak_memory(server, every=1.0) as memory, ThreadPoolExecutor(2) as pool:
            list(pool.map(see_first, names))
        for name in names + random.Random(0).sample(names, _MODELS):
            state, began = server.get(f"/v1/models/{name}").json()["status"]["state"], time.perf_counter()
            [answer] = server.post({"inputs": texts[0]}, f"/predictions/{name}").json()
            waits.setdefault(state, []).append(time.perf_counter() - began)
            scores.setdefault(name, []).append(answer["score"])
            memory.append(server.memory()[1])
        loaded = sum(each["status"]["state"] == "serving" for each in server.get("/v1/models").json()["data"])
    if (
        any(first != second for first, second in scores.values())
        or len({first for first, _ in scores.values()}) < _MODELS
    ):
        raise SystemExit("a model's answer changed, or was another's")
    rows = [[state, len(each), f"{statistics.median(each):.3f}", f"{max(each):.3f}"] for state, each in waits.items()]
    title = (
        f"{_MODELS} models under a limit of 4 GB: {loaded} in memory at the end, and a peak of {max(memory):,.0f} MB"
    )
    rounds.print_table(title, ["The model was", "Requests", "Median s", "Longest s"], rows)
    return []
