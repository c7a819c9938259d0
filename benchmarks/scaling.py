"""How time and memory grow with a request's size and with the number of requests, and how fast a refusal is."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

import harness

_HEADROOM = 400e6  # bytes of address space that the worker and the engine may add while they refuse


def _holders(server: harness.Server) -> list[psutil.Process]:
    engine = psutil.Process(server.status()["engine_pid"])
    return [engine, harness.wait_for(lambda: server.find("model_service_worker"), 5, "the worker")]


def _peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def by_size(server: harness.Server, texts: list[str]) -> None:
    holders, rng = _holders(server), random.Random(0)
    runs: dict[int, list[tuple[float, float]]] = {size: [] for size in (100, 250, 500, 1000)}
    for _ in range(5):
        for size, results in runs.items():
            for process in holders:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
            started = time.perf_counter()
            answers = server.post({"inputs": rng.choices(texts, k=size)}).json()
            results.append((time.perf_counter() - started, sum(map(_peak_bytes, holders))))
            if len(answers) != size:
                raise SystemExit(f"{size} texts got {answers}")
    print("| Texts in a request | ms | ms per text | Peak MB, worker and engine |\n|---|---|---|---|")
    for size, results in runs.items():
        seconds, peak = map(statistics.median, zip(*results, strict=True))
        print(f"| {size:,} | {1000 * seconds:.0f} | {1000 * seconds / size:.2f} | {peak / 1e6:.0f} |")


def refusals(server: harness.Server) -> None:
    bodies = {
        "7 MB body": {"inputs": "a " * 3_500_000},
        "3 million characters in a text": {"inputs": "abc " * 750_000},
        "1 million texts": {"inputs": ["a"] * 1_000_000},
        "1 million lines": b'"a"\n' * 1_000_000,
        "3 million levels of nesting": b"[" * 3_000_000 + b"]" * 3_000_000,
        "1.9 million characters, truncate off": {"inputs": "abc " * 475_000, "truncate": False},
        "a reply of 10 million scores": {"inputs": ["a"] * 130_000, "top_k": None},
    }
    holders = _holders(server)
    for process in holders:
        process.rlimit(psutil.RLIMIT_AS, (int(process.memory_info().vms + _HEADROOM), psutil.RLIM_INFINITY))
    print(f"\n| Past a limit, with {_HEADROOM / 1e6:.0f} MB of headroom | Status | ms |\n|---|---|---|")
    for name, body in bodies.items():
        encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
        started = time.perf_counter()
        status = server.post(encoded).status
        print(f"| {name} | {status} | {1000 * (time.perf_counter() - started):.0f} |")
    for process in holders:
        process.rlimit(psutil.RLIMIT_AS, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))


def over_time(server: harness.Server, texts: list[str], requests: int) -> None:
    print("\n| Requests so far | Resident MB, without the fork server |\n|---|---|")
    with harness.load(server.port, 32, texts) as calls:
        for mark in (requests // 10 * tenth for tenth in (1, 2, 4, 6, 8, 10)):
            harness.wait_for(lambda: len(calls) >= mark, 3600, "requests")  # noqa: B023
            print(f"| {len(calls):,} | {server.memory()[0]:.0f} |", flush=True)
    print(f"\n{sum(call.response.status != 200 for call in calls)} failed; {server.status()['restarts']} restarts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier's folder")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column, or a text per line")
    parser.add_argument("--requests", type=int, default=100_000)
    options = parser.parse_args()
    texts = [row["text"] for row in harness.read_rows(options.texts)]
    with (
        tempfile.TemporaryDirectory() as home,
        harness.safeserve(options.model.resolve(), Path(home), "--threads=1") as server,
    ):
        server.wait(settled=True)
        by_size(server, texts)
        refusals(server)
        over_time(server, texts, options.requests)


if __name__ == "__main__":
    main()
