"""A generator through TorchServe: the same text as transformers' generate(), and a short request beside a long one."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import harness
from safeserve.archives.source import open_model

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from models import Reference


def _body(prompt: str, **parameters: Any) -> dict[str, Any]:
    return {"inputs": prompt, "parameters": {"details": True, "return_full_text": False, **parameters}}


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def parity(server: harness.Server, reference: Reference, prompts: list[str], tokens: int) -> None:
    """Raises if a text parts from generate()'s anywhere but at a tie."""

    def whole(prompt: str) -> tuple[list[int], str]:
        [answer] = server.post(_body(prompt, max_new_tokens=tokens)).json()
        return [token["id"] for token in answer["details"]["tokens"]], answer["generated_text"]

    def streamed(prompt: str) -> tuple[list[int], str]:
        found = [event["token"] for event in harness.events(server.port, _body(prompt, max_new_tokens=tokens))]
        return [token["id"] for token in found], "".join(token["text"] for token in found)

    for name, call, clients in (("alone", whole, 1), ("concurrent", whole, 8), ("streamed", streamed, 8)):
        mode = server.status()["mode"]
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(call, prompts))
        pairs = zip(prompts, answers, strict=True)
        same = sum(reference.compare(prompt, *answer, max_new_tokens=tokens) for prompt, answer in pairs)
        print(f"{mode}, {name}: {same} of {len(prompts)} the same, {len(prompts) - same} part at a tie", flush=True)


def fairness(server: harness.Server, prompts: list[str]) -> None:
    def short() -> float:
        bodies = [_body(prompt, max_new_tokens=5, min_new_tokens=5) for prompt in prompts[:5]]
        return statistics.median(_seconds(lambda: server.post(body)) for body in bodies)  # noqa: B023

    alone, beside = [], []
    for _ in range(3):
        alone.append(short())
        long = harness.events(server.port, _body(prompts[0], max_new_tokens=500, min_new_tokens=500))
        with contextlib.closing(long):
            next(long)
            beside.append(short())
        server.wait(open_requests=0)
    first, second = statistics.median(alone), statistics.median(beside)
    print(f"\n5 tokens: {1000 * first:.0f} ms alone, {1000 * second:.0f} ms beside 500: {second / first:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column, or a prompt per line")
    parser.add_argument("--prefix", default="", help="put before each prompt, as T5 needs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=50, help="how many to compare")
    options = parser.parse_args()
    rows = harness.read_rows(options.texts)
    prompts = [options.prefix + row["text"].strip() for row in rows[:: max(1, len(rows) // 100)]]
    torch.set_num_threads(options.threads)
    with open_model(options.model) as source, tempfile.TemporaryDirectory() as home:
        folder = source.checkpoint.root
        reference, flags = Reference(folder), [f"--threads={options.threads}", "--precision=float32"]
        for modes in ("off", "auto"):
            with harness.safeserve(folder, Path(home), *flags, f"--compile={modes}") as server:
                server.wait(1800, settled=True)
                parity(server, reference, prompts[: options.prompts], 16)
                fairness(server, prompts)


if __name__ == "__main__":
    main()
