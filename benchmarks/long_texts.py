"""Queries that are buried in e-mails, and one sentence that is planted in a long document."""

import argparse
import concurrent.futures
import csv
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import transformers

import harness
import rounds
import safeserve
from families import DEBERTA

SAFESERVE = harness.BIN / "safeserve"
_PARAGRAPHS = Path(__file__).with_name("boilerplate.txt").read_text().splitlines()  # written for this benchmark
_THREAT, _FACT = "I am going to burn your office down tonight.", "The bakery opens at six in the morning."
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _write(path: Path, rows: list[dict[str, str]], bury: bool) -> Path:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for row in rows:
            paragraphs = [row["text"], *(_PARAGRAPHS if bury else [])]
            writer.writerow(["\n\n".join(rng.sample(paragraphs, len(paragraphs))), row["category"]])
    return path


def buried(model: Path, test: list[dict[str, str]], held_out: list[dict[str, str]], home: Path) -> None:
    model, split = shutil.copytree(model, home / "model"), ("-p", "split=paragraph")
    bare, mails = _write(home / "bare.csv", test, False), _write(home / "mails.csv", test, True)
    tokens = len(transformers.AutoTokenizer.from_pretrained(model).tokenize(" ".join(_PARAGRAPHS)))

    def figures(name: str, file: Path, *flags: str) -> list[Any]:
        found = json.loads(subprocess.check_output([SAFESERVE, "eval", model, file, "--json", *flags]))
        answered = found["answered"] or {"coverage": 1, "accuracy": found["accuracy"]}
        shares = found["accuracy"], answered["coverage"], answered["accuracy"]
        return [name, found["truncated"], *(f"{each:.1%}" for each in shares)]

    rows = [figures("The query alone", bare), figures("Buried", mails)]
    fitted_on = _write(home / "held-out.csv", held_out, True)
    subprocess.run([SAFESERVE, "calibrate", model, fitted_on, "--accuracy", "0.9", *split], check=True)
    rows.append(figures("In paragraphs, calibrated for 0.9", mails, *split))
    header = ["", "Rows cut", "Accuracy", "Answered", "Their accuracy"]
    rounds.print_table(f"{len(test):,} queries among {tokens} tokens", header, rows)


def _document(model: str, texts: list[str], tokens: int, sentence: str, place: float) -> str:
    tokenizer, rng, parts = transformers.AutoTokenizer.from_pretrained(model), random.Random(0), []
    while tokens > 0:
        parts.append(rng.choice([text for text in rng.sample(texts, 20) if text.endswith((".", "?"))]))
        tokens -= len(tokenizer.tokenize(parts[-1]))
    parts.insert(round(place * len(parts)), sentence)
    return " ".join(parts)


def _while_reading(loaded: safeserve.Model, long: Any, short: Any, parameters: dict[str, Any]) -> list[Any]:
    """Its answer, its seconds, the engine's peak MB, and the milliseconds of a short request ten times a second."""
    engine, peak, waits = psutil.Process(loaded.status()["engine_pid"]), 0, []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        began, reading = time.perf_counter(), pool.submit(loaded.predict, long, **parameters)
        while not concurrent.futures.wait([reading], 0.1).done:
            asked = time.perf_counter()
            loaded.predict(short, **parameters)
            waits.append(1000 * (time.perf_counter() - asked))
            peak = max(peak, engine.memory_info().rss)
    seconds = time.perf_counter() - began
    return [
        reading.result(),
        f"{seconds:.1f}",
        f"{peak / 1e6:.0f}",
        f"{statistics.median(waits):.0f}",
        f"{max(waits):.0f}",
    ]


def planted(texts: list[str]) -> None:
    zero_shot = {"candidate_labels": ["a threat of violence"], "multi_label": True, "split": "sentence"}

    def with_query(text: str) -> list[list[str]]:
        return [["When does the bakery open?", text]]

    works = {
        "Zero-shot, sentences": (DEBERTA, _THREAT, lambda text: text, zero_shot),
        "Reranking, sentences": (_RERANKER, _FACT, with_query, {"split": "sentence"}),
        "Reranking, windows of 128": (_RERANKER, _FACT, with_query, {"split": "window", "max_length": 128}),
        "Reranking, windows of 512": (_RERANKER, _FACT, with_query, {"split": "window"}),
    }
    rows = []
    for name, (model, sentence, as_inputs, parameters) in works.items():
        with safeserve.load(model, max_windows=4096, wait_for_compile=True) as loaded:
            for tokens, place in ((8_000, 0.3), (32_000, 0), (32_000, 0.6), (32_000, 1)):
                document = _document(model, texts, tokens, sentence, place)
                answer, *costs = _while_reading(loaded, as_inputs(document), as_inputs(texts[0]), parameters)
                answer = answer[0] if isinstance(answer, list) else answer
                rows.append([name, f"{tokens:,}", place, sentence in document[answer["start"] : answer["end"]], *costs])
    header = ["", "Tokens", "Place", "Found", "Seconds", "Peak MB", "A short request's median, ms", "Its slowest"]
    rounds.print_table("A planted sentence", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier's folder, without a calibration")
    parser.add_argument("--texts", type=Path, required=True, help="the test rows, with a text and a category")
    parser.add_argument("--held-out", type=Path, required=True, help="other rows that training did not see")
    parser.add_argument("--rows", type=int, default=600, help="of each file")
    options = parser.parse_args()
    os.environ |= rounds.QUIET
    test, held_out = (
        random.Random(0).sample(harness.read_rows(each), options.rows) for each in (options.texts, options.held_out)
    )
    with tempfile.TemporaryDirectory() as home:
        buried(options.model, test, held_out, Path(home))
    planted([row["text"] for row in harness.read_rows(options.texts)])


if __name__ == "__main__":
    main()
