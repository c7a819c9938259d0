"""ModernBERT and DeBERTa through `safeserve.load`, with default settings, against their peers."""

import contextlib
import functools
import random
import statistics
import tempfile
import threading
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

import encoders
import rounds
import safeserve
from rounds import Lead, Rival
from safeserve.checkpoint import hub

MODERNBERT, DEBERTA = "answerdotai/ModernBERT-base", "cross-encoder/nli-deberta-v3-small"
_OURS, _REFERENCE, _COSINE = "safeserve", "ONNX Runtime", 0.9999
_KINDS = {
    _OURS: "safeserve:auto",
    _REFERENCE: "onnxruntime:plain",
    "ONNX Runtime, fused": "onnxruntime:fused",
    "OpenVINO, from ONNX": "openvino",
    "OpenVINO": "openvino:from torch",
    "OpenVINO, float32": "openvino:from torch, float32",
}
_LABELS = ["card", "refund", "transfer", "fee", "fraud", "cash", "exchange rate", "identity", "top-up", "PIN"]


def modernbert(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    return _compare("ModernBERT-base", encoders.with_mean_pooling(MODERNBERT, home), (512, 4096), options, texts, home)


def deberta(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    return _compare("DeBERTa-v3-small", encoders.with_mean_pooling(DEBERTA, home), (512,), options, texts, home)


def _compare(
    title: str, model: Path, lengths: tuple[int, ...], options: Namespace, texts: list[str], home: Path
) -> list[Lead]:
    exactly = encoders.text_maker(model, texts)
    works: dict[str, encoders.Draw] = {
        "1 text": lambda rng: [[text] for text in rng.sample(texts, 10)],
        "32 short": lambda rng: [rng.sample(texts, 32)],
        **{f"{length:,} tokens": lambda rng, length=length: [[exactly(length, rng)]] for length in lengths},
    }
    with rounds.same_cores(options.threads), contextlib.ExitStack() as stack:
        rivals = {
            name: stack.enter_context(contextlib.closing(Rival(kind, model, options.threads, home)))
            for name, kind in _KINDS.items()
            if kind != "openvino" or "DeBERTa" not in title  # It cannot compile that graph.
        }
        cosines, times = dict.fromkeys(rivals, 1.0), {}
        for work, draw in works.items():
            count = min(options.rounds, 3) if work == "4,096 tokens" else options.rounds  # A round takes a minute.
            calls = [draw(random.Random(turn)) for turn in range(count + 1)]
            vectors: dict[str, list[list[float]]] = {name: [] for name in rivals}
            sizes = {
                name: encoders.best_batch(rival, calls[0][0]) if work == "32 short" else 1
                for name, rival in rivals.items()
            }
            runs = {
                name: functools.partial(encoders.mean_seconds, rival, calls, sizes[name], vectors[name])
                for name, rival in rivals.items()
            }
            times[work] = rounds.interleave(runs, count)
            for name, found in vectors.items():
                cosines[name] = min(cosines[name], encoders.least_cosine(found, vectors[_REFERENCE]))

    def cell(work: str, name: str) -> str:
        shown = f"{1000 * statistics.median(times[work][name]):,.1f}"
        return shown if name == _OURS else f"{shown}; {rounds.lead(work, times[work], _OURS, [name])}"

    rows = [[name, f"{cosines[name]:.6f}", *(cell(work, name) for work in works)] for name in rivals]
    rounds.print_table(f"{title} ({rivals[_OURS].about}): ms; our lead", ["", "Least cosine", *works], rows)
    accurate = [name for name in rivals if name != _OURS and cosines[name] >= _COSINE]
    return [rounds.lead(f"{title}, {work}", times[work], _OURS, accurate) for work in works]


def zero_shot(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    kinds = {_OURS: "safeserve:zero-shot", "pipeline": "zero_shot:1", "pipeline, batches of 10": "zero_shot:10"}
    scores: dict[str, list[list[float]]] = {name: [] for name in kinds}

    def seconds(name: str, rival: Rival, turn: int) -> float:
        taken, found = rival(random.Random(turn).sample(texts, 4), _LABELS)
        scores[name] += found
        return taken / 4

    with rounds.same_cores(options.threads), contextlib.ExitStack() as stack:
        model, runs = hub.download(DEBERTA), {}
        for name, kind in kinds.items():
            rival = stack.enter_context(contextlib.closing(Rival(kind, model, options.threads, home)))
            runs[name] = functools.partial(seconds, name, rival)
        times = rounds.interleave(runs, options.rounds)
    gaps = {name: np.abs(np.subtract(found, scores["pipeline"])).max() for name, found in scores.items()}
    rows = [[name, f"{1000 * statistics.median(times[name]):,.0f}", f"{gaps[name]:.4f}"] for name in kinds]
    rounds.print_table("Zero-shot on DeBERTa-v3-small, with 10 labels", ["", "ms", "Largest gap in a score"], rows)
    return [rounds.lead("Zero-shot on DeBERTa", times, _OURS, list(kinds)[1:])]


def first_start(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """Each start has an empty cache."""

    def seconds(model: Path, mode: str, _: int) -> float:
        chosen = {"compile": "off"} if mode == "eager" else {}
        with tempfile.TemporaryDirectory(dir=home) as cache:
            began = time.perf_counter()
            with safeserve.load(model, threads=options.threads, cache_dir=cache, **chosen) as loaded:
                while loaded.status()["mode"] != mode:
                    time.sleep(0.05)
                loaded.predict(texts[0])
                return time.perf_counter() - began

    rows = []
    for name in (MODERNBERT, DEBERTA):
        model = encoders.with_mean_pooling(name, home)
        runs = {mode: functools.partial(seconds, model, mode) for mode in ("eager", "native")}
        times = rounds.interleave(runs, min(options.rounds, 5))
        medians = [f"{statistics.median(each):.1f}" for each in times.values()]
        rows.append([name, *medians, rounds.lead("", times, "eager", ["native"])])
    rounds.print_table("A first start: seconds", ["", "Eager", "Until native serves", "Ratio"], rows)
    return []


def beside_a_long_text(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    model = encoders.with_mean_pooling(MODERNBERT, home)
    long_text, rng = encoders.text_maker(model, texts)(8192, random.Random(0)), random.Random(0)
    with safeserve.load(model, threads=options.threads, wait_for_compile=True) as loaded:

        def seconds(text: str) -> float:
            began = time.perf_counter()
            loaded.predict(text)
            return time.perf_counter() - began

        long_times = [seconds(long_text)]
        alone, beside = [seconds(text) for text in rng.sample(texts, 100)], []
        sender = threading.Thread(target=lambda: long_times.append(seconds(long_text)))
        sender.start()
        while sender.is_alive():
            beside.append(seconds(rng.choice(texts)))
    rows = [
        [name, len(short), f"{1000 * statistics.median(short):.0f}", f"{1000 * max(short):.0f}", f"{long:.1f}"]
        for name, short, long in zip(("Apart", "Together"), (alone, beside), long_times, strict=True)
    ]
    header = ["", "Short texts", "Their median, ms", "Their slowest, ms", "The long text, s"]
    rounds.print_table("ModernBERT-base: short texts and one of 8,192 tokens", header, rows)
    return []
