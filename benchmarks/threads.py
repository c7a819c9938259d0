"""The default number of threads against a single one, alone and beside a busy process, through TorchServe."""

import argparse
import contextlib
import functools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import rounds

_SECONDS = 3
_DEFAULT, _SINGLE, _EARLIER = "default threads", "1 thread", "the other checkout's default"


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _seconds_for_a_request(server: harness.Server, clients: int, texts: list[str], turn: int) -> float:
    with harness.load(server.port, clients, random.Random(turn).sample(texts, len(texts))) as calls:
        time.sleep(_SECONDS)
    if failed := [call.response for call in calls if call.response.status != 200]:
        raise SystemExit(f"{len(failed)} requests failed, such as {failed[0]}")
    return (max(call.ended for call in calls) - min(call.started for call in calls)) / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an encoder's folder")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column, or a text per line")
    parser.add_argument("--against", type=Path, help="another checkout of safeserve, to run with its defaults too")
    parser.add_argument("--rounds", type=int, default=9)
    options, flags = parser.parse_known_args()
    texts = [row["text"] for row in harness.read_rows(options.texts)]
    setups = {_DEFAULT: ([], {}), _SINGLE: (["--threads=1"], {})}
    if options.against:
        setups[_EARLIER] = ([], {"PYTHONPATH": str(options.against.resolve() / "handler")})
    rows = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        servers = {}
        for place, (name, (own, env)) in enumerate(setups.items()):
            server = harness.safeserve(options.model.resolve(), Path(scratch, str(place)), *own, *flags, env=env)
            servers[name] = stack.enter_context(server)
            status = server.wait(settled=True)
            print(f"{name}: {status['mode']}, {status['precision']}, up to {status['threads']} threads", flush=True)
        for busy, clients in ((0, 16), (0, 1), (1, 16), (1, 1)):
            work = {
                name: functools.partial(_seconds_for_a_request, each, clients, texts) for name, each in servers.items()
            }
            with _busy_processes(busy):
                times = rounds.interleave(work, options.rounds)
            cells = [
                f"{1 / statistics.median(times[name]):.0f}"
                + ("" if name == _DEFAULT else f"; {rounds.lead('', times, _DEFAULT, [name])}")
                for name in servers
            ]
            rows.append([busy, clients, *cells])
    rounds.print_table("Requests/s; the default's lead", ["Busy processes", "Clients", *servers], rows)


if __name__ == "__main__":
    main()
