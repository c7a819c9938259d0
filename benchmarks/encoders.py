"""`safeserve.load` against other ways of running an encoder, from texts to vectors."""

import contextlib
import functools
import json
import random
import shutil
import statistics
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
import transformers

import rounds
from rounds import Lead, Rival
from safeserve.checkpoint import hub
from safeserve.engine.device import Device

_PEERS = {
    "sentence-transformers": "sentence_transformers:float32",
    **{f"sentence-transformers, {each}": f"sentence_transformers:{each}" for each in Device().lower_precisions()},
    "ONNX Runtime": "onnxruntime:plain",
    "ONNX Runtime, fused": "onnxruntime:fused",
    "ONNX Runtime, int8": "onnxruntime:int8",
    "OpenVINO": "openvino",
    "OpenVINO, int8": "openvino:int8",
    "llama.cpp": "llama_cpp",
}
_OURS, _COARSE, _COSINE = "safeserve", "safeserve, int8", 0.999

Draw = Callable[[random.Random], list[list[str]]]  # a round's calls


def minilm(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    return _compare("MiniLM", _reading_512("sentence-transformers/all-MiniLM-L6-v2", home), options, texts, home)


def mpnet(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    return _compare("MPNet", _reading_512("sentence-transformers/all-mpnet-base-v2", home), options, texts, home)


def bert(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    return _compare("bert-base", with_mean_pooling("google-bert/bert-base-uncased", home), options, texts, home)


def _reading_512(name: str, home: Path) -> Path:
    """A copy without the lower limit that sentence-transformers gives it."""
    model = shutil.copytree(hub.download(name), home / "model")
    (model / "sentence_bert_config.json").write_text('{"max_seq_length": 512}')
    return model


def with_mean_pooling(name: str, home: Path) -> Path:
    """The model's body, as sentence-transformers would save it."""
    saved, model = hub.download(name), home / name.partition("/")[2]
    (model / "1_Pooling").mkdir(parents=True)
    for path in saved.iterdir():
        if path.name != "config.json":
            (model / path.name).hardlink_to(path.resolve())
    config = json.loads((saved / "config.json").read_text())
    config["architectures"] = [config["architectures"][0].partition("For")[0] + "Model"]
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    files = {
        "config.json": config,
        "modules.json": [
            {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in modules.items()
        ],
        "sentence_bert_config.json": {"max_seq_length": config["max_position_embeddings"]},
        "1_Pooling/config.json": {"word_embedding_dimension": config["hidden_size"], "pooling_mode_mean_tokens": True},
    }
    for file, content in files.items():
        (model / file).write_text(json.dumps(content))
    return model


def text_maker(model: Path, texts: list[str]) -> Callable[[int, random.Random], str]:
    """Its texts have a given number of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def exactly(tokens: int, rng: random.Random) -> str:
        text = " ".join(rng.choices(texts, k=tokens))
        offsets = tokenizer(text, return_offsets_mapping=True, truncation=True, max_length=tokens).offset_mapping
        return text[: offsets[-2][1]]

    return exactly


def _compare(title: str, model: Path, options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    exactly, more = text_maker(model, texts), {_COARSE: "safeserve:int8"}
    works: dict[str, Draw] = {
        "1 text": lambda rng: [[text] for text in rng.sample(texts, 20)],
        "32 short": lambda rng: [rng.sample(texts, 32)],
        "512 tokens": lambda rng: [[exactly(512, rng)]],
    }
    (home / "calibration.json").write_text(json.dumps(random.Random(0).sample(texts, 100)))
    peers = {name: kind for name, kind in _PEERS.items() if (title, name) != ("MPNet", "llama.cpp")}  # It lacks MPNet.
    with rounds.same_cores(options.threads), contextlib.ExitStack() as stack:
        rivals = {
            name: stack.enter_context(contextlib.closing(Rival(kind, model, options.threads, home)))
            for name, kind in ({_OURS: "safeserve:auto"} | more | peers).items()
        }
        precision = rivals[_OURS].about.split(",")[0]
        peaks = (precision, *Device().lower_precisions(), "float32")
        limits = {f"matrix limit, {each}": rounds.matrix_limit(each) for each in peaks}
        cosines, times = dict.fromkeys(rivals, 1.0), {}
        for work, draw in works.items():
            calls = [draw(random.Random(turn)) for turn in range(options.rounds + 1)]
            vectors: dict[str, list[list[float]]] = {name: [] for name in rivals}
            runs = {
                name: functools.partial(mean_seconds, rival, calls, best_batch(rival, calls[0][0]), vectors[name])
                for name, rival in rivals.items()
            }
            products = [statistics.mean(_products(model, call) for call in each) for each in calls]
            for name, limit in limits.items():
                runs[name] = lambda turn, limit=limit, products=products: limit(turn) * products[turn]
            times[work] = rounds.interleave(runs, options.rounds)
            for name, found in vectors.items():
                cosines[name] = min(cosines[name], least_cosine(found, vectors["sentence-transformers"]))

    def cell(work: str, name: str) -> str:
        shown = f"{1000 * statistics.median(times[work][name]):,.1f}"
        if name in limits:
            return f"{shown}; reached {rounds.lead(work, times[work], _OURS, [name]).median:.0%}"
        return shown if name == _OURS else f"{shown}; {rounds.lead(work, times[work], _OURS, [name])}"

    rows = [
        [
            f"{_OURS} ({rivals[name].about}{', the default' if name == _OURS else ''})"
            if name in (_OURS, *more)
            else name,
            f"{cosines[name]:.6f}" if name in rivals else "",
            *(cell(work, name) for work in works),
        ]
        for name in (*rivals, *limits)
    ]
    rounds.print_table(f"{title}: ms; the default's lead", ["", "Least cosine", *works], rows)
    accurate = [name for name in peers if cosines[name] >= _COSINE]
    return [
        rounds.lead(f"{title}, {work}{suffix}", times[work], ours, accurate)
        for ours, suffix in ((_OURS, ""), (_COARSE, ", int8"))
        for work in works
    ]


def mean_seconds(
    rival: Rival, calls: list[list[list[str]]], batch: int, vectors: list[list[float]], turn: int
) -> float:
    results = [rival(texts, batch) for texts in calls[turn]]
    vectors += [vector for _, found in results for vector in found]
    return statistics.mean(seconds for seconds, _ in results)


def best_batch(rival: Rival, texts: list[str]) -> int:
    sizes = [size for size in (1, 2, 4, 8, 16, 32) if size <= len(texts)] if not rival.about else [len(texts)]
    tries = [{size: rival(texts, size)[0] for size in sizes} for _ in range(2 if len(sizes) > 1 else 1)]
    return min(sizes, key=lambda size: min(each[size] for each in tries))


@functools.cache
def _described(model: Path) -> tuple[dict[str, int], Callable[..., dict[str, list[list[int]]]]]:
    stated = model / "sentence_bert_config.json"
    longest = json.loads(stated.read_text())["max_seq_length"] if stated.exists() else 512
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, model_max_length=longest)
    return json.loads((model / "config.json").read_text()), tokenizer


def _products(model: Path, texts: list[str]) -> int:
    """The multiplications in the linear layers and in attention, without any padding."""
    config, tokenizer = _described(model)
    hidden, lengths = config["hidden_size"], map(len, tokenizer(texts, truncation=True)["input_ids"])
    each = sum(length * hidden * (4 * hidden + 2 * config["intermediate_size"] + 2 * length) for length in lengths)
    return config["num_hidden_layers"] * each


def least_cosine(found: list[list[float]], expected: list[list[float]]) -> float:
    a, b = np.array(found), np.array(expected)
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())
