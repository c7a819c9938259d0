"""Requests per second through TorchServe: safeserve against a plain SetFit handler, in interleaved rounds."""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import harness


def measure(server: harness.Server, clients: int, texts: list[str], seconds: float) -> tuple[float, float, float]:
    """Requests per second, and the median and 99th percentile in milliseconds."""
    with harness.load(server.port, clients, texts) as calls:
        time.sleep(seconds)
    if failed := [call.response for call in calls if call.response.status != 200]:
        raise SystemExit(f"{len(failed)} requests failed, such as {failed[0]}")
    times = sorted(1000 * (call.ended - call.started) for call in calls)
    span = max(call.ended for call in calls) - min(call.started for call in calls)
    return len(calls) / span, statistics.median(times), times[int(0.99 * len(times))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a SetFit folder")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column, or a text per line")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    texts = [row["text"] for row in harness.read_rows(options.texts)]

    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(harness.safeserve(options.model.resolve(), home / "s", "--threads", options.threads))
        servers = {"safeserve": ours}
        for name, batch, delay in (
            ("plain, unbatched", 1, 1),
            ("plain, 16 / 1 ms", 16, 1),
            ("plain, 16 / 5 ms", 16, 5),
        ):
            plain = harness.plain_setfit(options.model, home / f"{batch}-{delay}", options.threads, batch, delay)
            servers[name] = stack.enter_context(plain)
        status = ours.wait(settled=True)
        for name, server in servers.items():
            harness.wait_for(lambda: server.post({"inputs": "ready?"}).status == 200, 300, name)  # noqa: B023
            for clients in options.clients:
                measure(server, clients, texts, 2 * options.seconds)  # warms the JVM
        print(f"safeserve is in {status['mode']}, {status['precision']}; {options.threads} threads each\n")
        print("| Clients | Server | Requests/s | p50 ms | p99 ms | safeserve's lead (range over rounds) |")
        print("|---|---|---|---|---|---|")
        for clients in options.clients:
            rounds: dict[str, list[tuple[float, float, float]]] = {name: [] for name in servers}
            for turn in range(options.rounds):
                random.Random(turn).shuffle(texts)
                for name in random.Random(turn).sample(list(servers), len(servers)):
                    rounds[name].append(measure(servers[name], clients, texts, options.seconds))
            for name, results in rounds.items():
                rate, median, tail = (statistics.median(column) for column in zip(*results, strict=True))
                leads = [mine[0] / theirs[0] for mine, theirs in zip(rounds["safeserve"], results, strict=True)]
                lead = f"{statistics.median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f})" * (name != "safeserve")
                print(f"| {clients} | {name} | {rate:.0f} | {median:.0f} | {tail:.0f} | {lead} |", flush=True)
        print("\n| Server | Resident MB, without the spare | Proportional MB, all processes |\n|---|---|---|")
        for name, server in servers.items():
            print("| {} | {:.0f} | {:.0f} |".format(name, *server.memory()))


if __name__ == "__main__":
    main()
