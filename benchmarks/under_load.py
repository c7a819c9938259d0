"""A server with too much to do: overload, a troubled neighbour, workers against threads, and the event loop's limit."""

import contextlib
import functools
import json
import multiprocessing
import socket
import statistics
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import crowds
import harness
import rounds
from rounds import Lead
from safeserve.core import machine

_FLOOD_SECONDS, _PATIENCE, _TIMES_CAPACITY = 15, 3, 2.5
_BULK_TEXTS = 2000
_A, _B = "/predictions/a", "/predictions/b"


def _requests(texts: list[str], size: int, path: str = "/invocations") -> list[bytes]:
    starts = range(0, len(texts) - size, size)
    bodies = (json.dumps({"inputs": texts[start : start + size]}).encode() for start in starts)
    return [crowds.message(path, body) for body in bodies]


def overload(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """Capacity is what 16 patient callers get, just before and just after."""
    rows = []
    for host, cases in (("builtin", [(10, 0), (10, 1), (1, 0), (256, 0)]), ("torchserve", [(10, 0)])):
        with harness.safeserve(options.setfit, home / host, f"--server={host}") as server, ThreadPoolExecutor() as pool:
            server.wait(settled=True)
            crowds.rate_of(server.port, _requests(texts, 1), 16, 3)
            for size, bulk_callers in cases:
                requests = _requests(texts, size)
                before = crowds.rate_of(server.port, requests, 16, 6)
                rate = _TIMES_CAPACITY * before
                flood = pool.submit(crowds.open_loop, server.port, requests, rate, _FLOOD_SECONDS, _PATIENCE)
                time.sleep(5)
                bulk = crowds.closed_loop(server.port, _requests(texts, _BULK_TEXTS), bulk_callers, 1)
                outcomes = flood.result()
                time.sleep(11)  # until the server has forgotten how soon those callers gave up
                capacity = (before + crowds.rate_of(server.port, requests, 16, 6)) / 2
                counts = Counter(each.status for each in outcomes)
                refusals = [each.seconds for each in outcomes if each.status in (429, 503)] or [0]
                rows.append([
                    host,
                    size,
                    f"{capacity:.1f}",
                    len(outcomes),
                    f"{counts[200]} ({counts[200] / capacity / _FLOOD_SECONDS:.0%})",
                    f"{counts[429] + counts[503]} in {1000 * statistics.median(refusals):.0f} ms",
                    counts[0],
                    ", ".join(f"{each.status} in {each.seconds:.0f} s" for each in bulk),
                ])  # fmt: skip
    header = ["Host", "Texts", "Capacity", "Sent", "Answered, of capacity", "Refused", "Gave up", "Bulk request"]
    rounds.print_table(f"{_TIMES_CAPACITY} times the capacity, from callers who wait {_PATIENCE} s", header, rows)
    return []


def _declare_and_stall(port: int, seconds: float) -> None:
    with contextlib.ExitStack() as held:
        for _ in range(17):
            connection = held.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(crowds.message(_A, b"", length=6_000_000))
        time.sleep(seconds)


def _send_in_chunks(port: int, seconds: float) -> None:
    body = json.dumps({"inputs": "my card"}).encode().ljust(83_000)
    head = f"POST {_A} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
    crowds.rate_of(port, [b"%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (head.encode(), len(body), body)], 10, seconds)


def _send_large(port: int, seconds: float) -> None:
    """Lines are the slowest to parse. The callers leave at the end, since the answers would take half an hour."""
    request = crowds.message(_A, b'{"inputs": "card"}\n' * 299_000, "application/jsonlines")
    with contextlib.ExitStack() as held:
        for _ in range(5):
            held.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
        time.sleep(seconds)


def neighbours(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """One caller asks `b` ten times a second, while another process troubles `a`. The quiet runs lie in between."""
    seconds, rows = 8, []
    small = _requests(texts, 1, _B)
    padded = [crowds.message(_B, json.dumps({"inputs": text}).encode().ljust(2000)) for text in texts[:200]]
    spawning = multiprocessing.get_context("spawn")
    with harness.safeserve(f"a={options.setfit}", home, f"b={options.setfit}") as server:
        harness.wait_for(lambda: server.get("/ping").status == 200, 600, "the port")
        for name in "ab":
            harness.wait_for(lambda: server.get(f"/v1/models/{name}").json()["status"]["settled"], 600, name)  # noqa: B023
        flood = _requests(texts, 10, _A)
        rate = _TIMES_CAPACITY * crowds.rate_of(server.port, flood, 16, 4)
        troubles: dict[str, Callable[[], object]] = {
            "17 callers declare a length and stall": functools.partial(_declare_and_stall, server.port, seconds + 1),
            "10 callers send chunked bodies of 83 kB": functools.partial(_send_in_chunks, server.port, seconds + 1),
            "2.5 times its capacity": functools.partial(crowds.open_loop, server.port, flood, rate, seconds + 1, 3),
            "5 bodies of 5.7 MB": functools.partial(_send_large, server.port, seconds + 1),
        }

        def ask() -> list[crowds.Outcome]:
            return crowds.open_loop(server.port, [*small[:40], *padded[:40]], 10, seconds, 30)

        with ProcessPoolExecutor(1, spawning) as other:
            other.submit(_requests, texts, 1).result()
            for name, trouble in troubles.items():
                quiet, troubled = [], []
                for _ in range(max(1, options.rounds // 5)):
                    quiet += ask()
                    running = other.submit(trouble)
                    time.sleep(0.5)
                    troubled += ask()
                    running.result()
                    time.sleep(3)
                usual, now = (
                    1000 * np.percentile([each.seconds for each in run], [50, 95]) for run in (quiet, troubled)
                )
                failed = sum(each.status != 200 for each in troubled)
                times = [f"{new:.1f} ms, {new / old:.1f} times" for old, new in zip(usual, now, strict=True)]
                rows.append([name, f"{failed} of {len(troubled)}", *times])
    rounds.print_table("Another model's requests, against their usual", ["Beside", "Failed", "Median", "95th"], rows)
    return []


@contextlib.contextmanager
def _settled(model: Path, home: Path, *flags: str) -> Iterator[harness.Server]:
    with harness.safeserve(model, home, "--server=builtin", *flags) as server:
        server.wait(settled=True)
        yield server


def workers(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """One engine with a thread for each core, against an engine for each core."""
    cores, rows = machine.cpu_limit(), []
    with (
        _settled(options.setfit, home / "1") as one,
        _settled(options.setfit, home / "n", f"--workers={cores}") as many,
    ):
        for size, callers in ((1, 1), (1, 16), (32, 1), (32, 16)):
            requests = _requests(texts, size)
            runs = {
                name: lambda _, port=server.port: 1 / crowds.rate_of(port, requests, callers, 1.5)  # noqa: B023
                for name, server in (("threads", one), ("workers", many))
            }
            times = rounds.interleave(runs, options.rounds)
            rates = [f"{size / statistics.median(times[name]):.0f}" for name in runs]
            rows.append([size, callers, *rates, rounds.lead("", times, "workers", ["threads"])])
        rows.append(["MB", "", *(f"{server.memory()[1]:.0f}" for server in (one, many)), ""])
    header = ["Texts", "Callers", f"1 engine of {cores} threads", f"{cores} engines", "The engines' lead"]
    rounds.print_table("Texts a second", header, rows)
    return []


def event_loop(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """The CPU time of a request in the server's own process, which one core has to supply, and in the engine."""
    rows = []
    with _settled(options.setfit, home, "--threads=1") as server:
        processes = [psutil.Process(server.process.pid), psutil.Process(server.status()["engine_pid"])]
        for size in (1, 32):
            before = [sum(each.cpu_times()[:2]) for each in processes]
            count = len(crowds.closed_loop(server.port, _requests(texts, size), 32, 10))
            own, engine = (
                (sum(each.cpu_times()[:2]) - then) / count for each, then in zip(processes, before, strict=True)
            )
            rows.append([size, f"{1e6 * own:.0f}", f"{1 / own:,.0f}", f"{1e6 * engine:.0f}", f"{engine / own:.0f}"])
        pings = crowds.rate_of(server.port, [crowds.message("/ping", b"")], 32, 5)
    header = ["Texts", "Server, µs", "Requests a second that it can carry", "Engine, µs", "Cores that it can feed"]
    rounds.print_table(f"The event loop, which answers {pings:,.0f} pings a second", header, rows)
    return []
