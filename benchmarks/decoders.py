"""A generator in a server, against libraries that pay for no server."""

import contextlib
import functools
import random
import statistics
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

import harness
import rounds
from rounds import Lead, Rival
from safeserve.checkpoint import hub
from safeserve.checkpoint.folder import inspect

_TOKENS, _OURS = 48, "safeserve, float32"
_PEERS = {"generate": "generate", "CTranslate2": "ctranslate2", "CTranslate2, packed MKL": "ctranslate2:packed MKL"}


def _served(server: harness.Server, prompts: list[str], tokens: int) -> tuple[float, list[list[int]]]:
    def call(prompt: str) -> list[int]:
        [answer] = server.post(
            {"inputs": prompt, "max_new_tokens": tokens, "min_new_tokens": tokens, "details": True}
        ).json()
        return [token["id"] for token in answer["details"]["tokens"]]

    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        found = list(pool.map(call, prompts))
    return time.perf_counter() - started, found


def distilgpt2(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    model = hub.download("distilbert/distilgpt2")
    shapes = inspect(model).weights.shapes
    weights = 4 * sum(shape[0] * shape[1] for name, shape in shapes.items() if len(shape) == 2 and "wpe" not in name)
    # Prompts of one length, since CTranslate2 reads the rest of a longer one a token at a time.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = [text for text in map(str.strip, texts) if len(tokenizer(text).input_ids) == 12]
    with contextlib.ExitStack() as stack:
        rivals = {}
        for precision in ("float32", "int8"):
            flags = (f"--threads={options.threads}", f"--precision={precision}", "--server=builtin")
            server = stack.enter_context(harness.safeserve(model, home / precision, *flags))
            rivals[f"safeserve, {server.wait(1800, settled=True)['precision']}"] = functools.partial(_served, server)
        flags = (f"--threads={options.threads}", "--precision=float32")
        on_java = stack.enter_context(harness.safeserve(model, home / "torchserve", *flags))
        on_java.wait(1800, settled=True)
        rivals["safeserve, float32, on TorchServe"] = functools.partial(_served, on_java)
        for name, kind in _PEERS.items():
            rivals[name] = stack.enter_context(contextlib.closing(Rival(kind, model, options.threads, home)))
        limit, times = rounds.bandwidth_limit(), {}
        written: dict[str, list[list[int]]] = {name: [] for name in rivals}

        def seconds(name: str, clients: int, turn: int) -> float:
            taken, found = rivals[name](random.Random(turn).sample(texts, clients), _TOKENS)
            written[name] += found
            return taken

        for clients in (1, 8):
            runs = {name: functools.partial(seconds, name, clients) for name in rivals}
            runs["memory bandwidth"] = lambda turn: limit(turn) * weights * _TOKENS
            times[clients] = rounds.interleave(runs, options.rounds)

    def cell(clients: int, name: str) -> str:
        rate, lead = (
            clients * _TOKENS / statistics.median(times[clients][name]),
            rounds.lead("", times[clients], _OURS, [name]),
        )
        if name == _OURS:
            return f"{rate:.0f}"
        return f"{rate:.0f}; {lead}" if name in rivals else f"{rate:.0f}; reached {lead.median:.0%}"

    def same(name: str) -> str:
        return f"{sum(map(list.__eq__, written[name], written['generate']))} of {len(written[name])}"

    rows = [[name, same(name) if name in rivals else "", cell(1, name), cell(8, name)] for name in times[1]]
    rounds.print_table("distilgpt2: tokens/s; float32's lead", ["", "Same text", "1 client", "8 clients"], rows)
    return [rounds.lead(f"distilgpt2, {count} at once", each, _OURS, list(_PEERS)) for count, each in times.items()]
