"""Interleaved rounds, the tables that they make, and the machine's own limits."""

import contextlib
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.library import best_library
from safeserve.engine.stock import kernel_linear

PEERS = Path(__file__).resolve().parent.parent / ".venv-peers" / "bin"
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
_IN_OUR_ENVIRONMENT = ("safeserve", "sentence_transformers", "generate", "zero_shot")

Times = dict[str, list[float]]


class Lead(NamedTuple):
    work: str
    rival: str
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


class Rival:
    """One of rivals.py."""

    def __init__(self, kind: str, model: Path, threads: int, home: Path) -> None:
        python = sys.executable if kind.startswith(_IN_OUR_ENVIRONMENT) else PEERS / "python"
        self._log = home / f"{kind}.log"
        env = os.environ | QUIET | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        command = [python, Path(__file__).with_name("rivals.py"), kind, model, str(threads), home]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=env
            )
        self.about = self._read()

    def __call__(self, *arguments: Any) -> tuple[float, Any]:
        self._process.stdin.write(json.dumps(arguments).encode() + b"\n")
        self._process.stdin.flush()
        return tuple(self._read())

    def _read(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._log.stem} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def same_cores(count: int) -> Iterator[None]:
    """For this thread and what it starts. On a shared machine, one core can stay much slower than the next."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def interleave(rivals: Mapping[str, Callable[[int], float]], rounds: int) -> Times:
    """Each gets the round's number, and returns its seconds. The order is shuffled, and the first round only warms."""
    times: Times = {name: [] for name in rivals}
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(list(rivals), len(rivals)):
            times[name].append(rivals[name](turn))
    return {name: found[1:] for name, found in times.items()}


def lead(work: str, times: Times, ours: str, rivals: list[str]) -> Lead:
    """Over the fastest of these, round by round."""
    ratios = {name: [theirs / mine for mine, theirs in zip(times[ours], times[name], strict=True)] for name in rivals}
    best = min(rivals, key=lambda name: statistics.median(ratios[name]))
    return Lead(work, best, statistics.median(ratios[best]), min(ratios[best]), max(ratios[best]))


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    lines = [" | ".join(map(str, row)) for row in (header, ["---"] * len(header), *rows)]
    print(f"\n## {title}\n", *(f"| {line} |" for line in lines), sep="\n", flush=True)


def _quickest(work: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


def _on_kernel(quantize: Callable[..., panels.Quantized], weight: torch.Tensor) -> kernel_linear.KernelLinear:
    kernel_linear.use(best_library())
    return kernel_linear.KernelLinear(quantize(weight.numpy(), torch.zeros(len(weight)).numpy()))


def matrix_limit(precision: str) -> Callable[[int], float]:
    """Seconds for one multiplication and its addition: the best run of the fastest product here, on a warm cache."""
    rows, inputs, outputs = 192, 768, 3072
    x, weight, products = torch.randn(rows, inputs), torch.randn(outputs, inputs), []
    if precision in ("float32", "int16") and Device().runs_kernels:
        layer = _on_kernel(panels.in_int16 if precision == "int16" else panels.in_float32, weight)
        products.append((functools.partial(layer, x), rows * inputs * outputs))
    if precision != "int16":
        square = torch.randn(1024, 1024).to(getattr(torch, precision))
        products.append((lambda: square @ square, 1024**3))
    return lambda _: min(_quickest(work, 8) / count for work, count in products)


def bandwidth_limit() -> Callable[[int], float]:
    """Seconds to read a byte from memory, by whichever of torch's sum and our kernel reads faster."""
    block = torch.ones(100_000, 768)
    readers = [block.sum]
    if Device().runs_kernels:
        layer = _on_kernel(panels.in_float32, block)
        readers.append(lambda: layer(block[:1]))
    return lambda _: min(_quickest(each, 3) for each in readers) / block.nbytes
