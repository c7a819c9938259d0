"""`predict` against the bare engine, a calibration on new rows, and attributions against chance."""

import argparse
import contextlib
import csv
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

import harness
import rounds
import safeserve
from safeserve.core import words
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor

SAFESERVE = harness.BIN / "safeserve"


def speed_and_memory(model: Path, texts: list[str], rows: int, count: int, home: Path) -> None:
    peaks: dict[int, float] = {}

    def predict(size: int) -> float:
        with (home / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *zip(range(size), itertools.cycle(texts))])
        began = time.perf_counter()
        with psutil.Popen([SAFESERVE, "predict", model, home / "in.csv", "-o", home / "out.csv"]) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peaks[size] = max(peaks.get(size, 0), sum(each.memory_info().rss for each in family) / 1e6)
                time.sleep(0.2)
        return time.perf_counter() - began

    def engine(size: int) -> float:
        """It has started before the clock does, and always has a second job waiting."""
        with contextlib.closing(Supervisor(ModelSpec(model, Settings(wait_for_compile=True)))) as supervisor:
            supervisor.wait_until_ready()
            source, numbers, began = itertools.islice(itertools.cycle(texts), size), [], time.perf_counter()
            while batch := list(itertools.islice(source, 512)):
                numbers += supervisor.submit([Job(batch, [ClassifyOptions()] * len(batch))])
                if len(numbers) == 2:
                    supervisor.collect({numbers.pop(0): None})
            supervisor.collect({numbers.pop(): None})
            return time.perf_counter() - began

    rivals = {
        name: lambda turn, run=run: run(rows if turn else 100)
        for name, run in (("predict", predict), ("engine", engine))
    }
    times = rounds.interleave(rivals, count)
    predict(rows // 10)
    rates = [f"{rows / statistics.median(times[name]):.0f}" for name in rivals]
    header = ["predict, rows/s", "Bare engine", "Share", "Peak MB", "With a tenth of the rows"]
    share = rounds.lead("", times, "predict", ["engine"])
    rounds.print_table(f"{rows:,} rows", header, [[*rates, share, f"{peaks[rows]:.0f}", f"{peaks[rows // 10]:.0f}"]])


def calibration(model: Path, held_out: Path, test: Path, home: Path) -> None:
    copy, rows = shutil.copytree(model, home / "calibrated"), []
    for accuracy in (None, 0.9, 0.95, 0.97):
        if accuracy:
            subprocess.run([SAFESERVE, "calibrate", copy, held_out, "--accuracy", str(accuracy)], check=True)
        figures = json.loads(subprocess.check_output([SAFESERVE, "eval", copy, test, "--json"]))
        answered = figures["answered"] or {"coverage": 1, "accuracy": figures["accuracy"]}
        rows.append(
            [
                accuracy,
                f"{figures['calibration_error']:.3f}",
                *(f"{answered[name]:.1%}" for name in ("coverage", "accuracy")),
            ]
        )
    rounds.print_table("On the test rows", ["Asked for", "Calibration error", "Answered", "Their accuracy"], rows)


def attributions(model: Path, texts: list[str]) -> None:
    """The shortened texts are sent again, so the falls do not come from the attributions themselves."""
    rng, falls, changes = random.Random(0), {}, {}
    texts = rng.sample(texts, min(500, len(texts)))
    with safeserve.load(model, wait_for_compile=True) as loaded:
        answers = loaded.predict(texts, attributions=True)
        for name, choose in (
            ("highest", lambda found: max(found, key=lambda word: word["score"])),
            ("random", rng.choice),
        ):
            chosen = [choose(answer["attributions"]) for answer in answers]
            shorter = [
                words.without(text, each["start"], each["end"]) for text, each in zip(texts, chosen, strict=True)
            ]
            pairs = list(zip(answers, loaded.predict(shorter, top_k=None), strict=True))
            falls[name] = statistics.fmean(
                old["score"] - next(each["score"] for each in new if each["label"] == old["label"])
                for old, new in pairs
            )
            changes[name] = statistics.fmean(old["label"] != new[0]["label"] for old, new in pairs)
    rows = [[name, f"{falls[name]:.3f}", f"{changes[name]:.0%}"] for name in falls]
    rounds.print_table("One word removed", ["Word", "Mean fall of the score", "Label changes"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier's folder, without a calibration")
    parser.add_argument("--texts", type=Path, required=True, help="the test rows")
    parser.add_argument("--held-out", type=Path, required=True, help="other rows that training did not see")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    os.environ |= rounds.QUIET
    texts = [row["text"] for row in harness.read_rows(options.texts)]
    with tempfile.TemporaryDirectory() as home:
        speed_and_memory(options.model.resolve(), texts, options.rows, options.rounds, Path(home))
        calibration(options.model, options.held_out, options.texts, Path(home))
        attributions(Path(home, "calibrated"), texts)


if __name__ == "__main__":
    main()
