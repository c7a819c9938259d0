"""SetFit through our servers, against the handler that people write and infinity: its rate, and its start."""

import contextlib
import functools
import random
import shutil
import statistics
import time
from argparse import Namespace
from pathlib import Path

import harness
import rounds
from harness import free_port
from rounds import Lead, Rival
from safeserve.checkpoint import hub

_OURS, _BUILTIN, _SECONDS = "safeserve on TorchServe", "built-in server", 2
_PLAIN = {"plain, unbatched": (1, 1), "plain, 16 in 1 ms": (16, 1), "plain, 16 in 5 ms": (16, 5)}
_INFINITY = {"infinity, torch": "torch", "infinity, ONNX": "optimum"}
# It has no setting for ONNX Runtime's threads, and would take every core. Its optimum looks for an exporter that
# torch has moved.
_INFINITY_MAIN = """
import os, sys
from torch.onnx._internal.torchscript_exporter import symbolic_opset14
sys.modules["torch.onnx.symbolic_opset14"] = symbolic_opset14
import onnxruntime, infinity_emb.cli
begin = onnxruntime.InferenceSession.__init__
def with_threads(self, path, sess_options=None, *more, **named):
    options = sess_options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    begin(self, path, options, *more, **named)
onnxruntime.InferenceSession.__init__ = with_threads
infinity_emb.cli.cli()
"""


def _infinity(engine: str, threads: int, home: Path) -> harness.Server:
    """It serves no SetFit head, so it gets the lighter job of embedding with the same body."""
    model, port = home / "model", free_port()
    shutil.copytree(hub.download("sentence-transformers/all-MiniLM-L6-v2"), model)
    if engine == "optimum":
        Rival("onnxruntime:fused", model, threads, home).close()
        for name in ("model.onnx", "twin.onnx"):  # Given one file in a local folder, optimum rejects its full path.
            (model / name).hardlink_to(home / "fused.onnx")
    options = f"--engine {engine} --device cpu --host 127.0.0.1 --port {port} --log-level warning --no-model-warmup"
    options += " --onnx-disable-optimize --no-bettertransformer"  # The graph is fused, and torch's attention is newer.
    command = [rounds.PEERS / "python", "-c", _INFINITY_MAIN, "v2", "--model-id", model, *options.split()]
    return harness.Server(command, port, home, rounds.QUIET | {"OMP_NUM_THREADS": str(threads)})


def _route(name: str) -> tuple[str, str]:
    return ("/embeddings", "input") if name in _INFINITY else ("/invocations", "inputs")


def _wait(name: str, server: harness.Server) -> None:
    def answers() -> bool:
        if server.process.poll() is not None:
            raise SystemExit(f"{name} exited:\n{server.log[-3000:]}")
        path, key = _route(name)
        return server.post({key: "Is it ready?"}, path).status == 200

    harness.wait_for(answers, 300, name)


def throughput(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(harness.safeserve(options.setfit, home / "torchserve", "--threads", options.threads))
        status, servers = ours.wait(settled=True), {_OURS: ours}
        flags = ("--threads", options.threads, "--server=builtin")
        servers[_BUILTIN] = stack.enter_context(harness.safeserve(options.setfit, home / "builtin", *flags))
        servers[_BUILTIN].wait(settled=True)
        for name, batching in _PLAIN.items():
            place = home / "-".join(map(str, batching))
            servers[name] = stack.enter_context(harness.plain_setfit(options.setfit, place, options.threads, *batching))
        for name, engine in _INFINITY.items():
            servers[name] = stack.enter_context(_infinity(engine, options.threads, home / engine))
        waits: dict[tuple[str, int], list[float]] = {}

        def seconds(name: str, clients: int, turn: int) -> float:
            """For each request."""
            chosen, (path, key) = random.Random(turn).sample(texts, len(texts)), _route(name)
            with harness.load(servers[name].port, clients, chosen, path=path, key=key) as calls:
                time.sleep(_SECONDS * (1 if turn else 3))  # The first round warms the JVM.
            if failed := [call.response for call in calls if call.response.status != 200]:
                raise SystemExit(f"{len(failed)} of {name}'s requests failed, such as {failed[0]}")
            waits.setdefault((name, clients), []).extend(1000 * (call.ended - call.started) for call in calls if turn)
            return (max(call.ended for call in calls) - min(call.started for call in calls)) / len(calls)

        for name, server in servers.items():
            _wait(name, server)
        times = {
            clients: rounds.interleave(
                {name: functools.partial(seconds, name, clients) for name in servers}, options.rounds
            )
            for clients in (1, 16)
        }
        memory = {name: f"{server.memory()[1]:,.0f}" for name, server in servers.items()}

    def cells(name: str, clients: int) -> list[str]:
        lead = f"; {rounds.lead('', times[clients], _OURS, [name])}" if name != _OURS else ""
        tail = statistics.quantiles(waits[name, clients], n=100)[-1]
        return [f"{1 / statistics.median(times[clients][name]):.0f}{lead}", f"{tail:.0f}"]

    rows = [[name, *cells(name, 1), *cells(name, 16), memory[name]] for name in servers]
    title = f"SetFit through a server ({status['precision']}, {status['mode']}): requests/s; our lead on TorchServe"
    rounds.print_table(title, ["", "1 client", "p99 ms", "16 clients", "p99 ms", "MB"], rows)
    return [
        rounds.lead(f"SetFit, {ours}, {clients} at once", each, ours, list(group))
        for ours in (_BUILTIN, _OURS)
        for clients, each in times.items()
        for group in (_PLAIN, _INFINITY)
    ]


def start(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """The first round fills the cache."""

    def ours(host: str, turn: int) -> float:
        began = time.perf_counter()
        with harness.safeserve(
            options.setfit, home / f"{host}{turn}", f"--server={host}", "--threads", options.threads
        ) as server:
            _wait(host, server)
            seconds = time.perf_counter() - began
            if turn and server.status()["mode"] == "eager":
                raise SystemExit(f"the first answer was an eager engine's:\n{server.log[-3000:]}")
            server.wait(settled=True)
            return seconds

    def plain(turn: int) -> float:
        began = time.perf_counter()
        with harness.plain_setfit(options.setfit, home / f"plain{turn}", options.threads, 1, 1) as server:
            _wait("plain", server)
            return time.perf_counter() - began

    starts = {host: functools.partial(ours, host) for host in ("torchserve", "builtin")} | {"plain": plain}
    times = rounds.interleave(starts, min(options.rounds, 5))
    rows = [
        [name, f"{statistics.median(each):.2f}", rounds.lead("", times, "plain", [name])]
        for name, each in times.items()
    ]
    rounds.print_table(
        "From the command to the first answer, with a warm cache", ["", "Seconds", "Times plain's"], rows
    )
    return []
