"""SmolLM2-135M in int8 against llama.cpp's server in Q8_0: speed, perplexity, reused prefixes and the start."""

import contextlib
import functools
import math
import random
import re
import statistics
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

import harness
import rounds
from harness import free_port
from rounds import Lead
from safeserve.checkpoint import hub
from safeserve.core.settings import Settings
from safeserve.engine.generator.kv_cache import CacheEntry
from safeserve.engine.main import start_engine
from safeserve.ipc.messages import ModelSpec, Plan
from safeserve.supervisor.supervisor import Supervisor

_MODEL, _TOKENS, _OURS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48, "safeserve, int8"
_LLAMA = rounds.PEERS.parent / "llama"
_CONTEXT, _CHUNKS = 512, 4  # for the perplexity


def _gguf(model: Path, home: Path) -> Path:
    command = [rounds.PEERS / "python", _LLAMA / "convert_hf_to_gguf.py", model, "--outtype", "q8_0"]
    subprocess.run([*command, "--outfile", home / "model.gguf"], check=True, capture_output=True)
    return home / "model.gguf"


@contextlib.contextmanager
def _llama_server(weights: Path, threads: int, home: Path, options: str) -> Iterator[harness.Server]:
    port = free_port()
    command = [
        _LLAMA / "build/bin/llama-server",
        "-m",
        weights,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--threads",
        threads,
    ]
    home.mkdir()
    with harness.Server([*command, "--parallel", 8, "-c", 16384, *options.split()], port, home, {}) as server:
        harness.wait_for(lambda: server.get("/health").status == 200, 120, "llama.cpp")
        yield server


def _complete(server: harness.Server, ours: bool, prompts: list[str], tokens: int) -> float:
    def call(prompt: str) -> None:
        exactly = {"min_new_tokens": tokens, "prompt_cache_key": "one user"} if ours else {"ignore_eos": True}
        reply = server.post({"prompt": prompt, "max_tokens": tokens, "temperature": 0} | exactly, "/v1/completions")
        if reply.json()["usage"]["completion_tokens"] != tokens:
            raise SystemExit(f"a reply has another length: {reply}")

    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(call, prompts))
    return time.perf_counter() - started


def against_llama_cpp(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    model = hub.download(_MODEL)
    tokenizer, weights = transformers.AutoTokenizer.from_pretrained(model), _gguf(model, home)

    def prompt(tokens: int, seed: str) -> str:
        return tokenizer.decode(tokenizer(" ".join(random.Random(seed).sample(texts, 200))).input_ids[:tokens])

    with contextlib.ExitStack() as stack:
        rivals = {}
        for precision in ("int8", "auto"):
            flags = (
                "--server=builtin",
                f"--threads={options.threads}",
                f"--precision={precision}",
                "--compile=native,eager",
            )
            server = stack.enter_context(harness.safeserve(model, home / precision, *flags))
            status = server.wait(180, settled=True)
            if status["mode"] != "native":
                raise SystemExit(f"native did not serve: {status['attempts']}")
            name = f"safeserve, {status['precision']}" + " (the default)" * (precision == "auto")
            rivals[name] = functools.partial(_complete, server, True)
        peers = {"llama.cpp, Q8_0": "-fa off", "llama.cpp, Q8_0, flash attention": "-fa on"}
        for place, (name, given) in enumerate(peers.items()):
            server = stack.enter_context(_llama_server(weights, options.threads, home / f"llama{place}", given))
            rivals[name] = functools.partial(_complete, server, False)

        def short(clients: int, name: str, turn: int) -> float:
            return rivals[name]([prompt(12, f"{clients} {turn} {each}") for each in range(clients)], _TOKENS)

        def long(question: str, name: str, turn: int) -> float:
            return rivals[name]([f"{prompt(1000, f'long {turn}')} {prompt(16, f'{question} {turn}')}"], 1)

        def later(name: str, turn: int) -> float:
            first = long("first", name, turn + 1000)
            return long("later", name, turn + 1000) / first

        works = {
            "1 client": functools.partial(short, 1),
            "8 clients": functools.partial(short, 8),
            "a prompt of 1,000 tokens": functools.partial(long, "first"),
            "later": later,
        }
        times = {
            work: rounds.interleave({name: functools.partial(run, name) for name in rivals}, options.rounds)
            for work, run in works.items()
        }
    shares = times.pop("later")

    def row(name: str) -> list[str]:
        one, eight, first = (statistics.median(each[name]) for each in times.values())
        figures = (f"{_TOKENS / one:.0f}", f"{8 * _TOKENS / eight:.0f}", f"{first:.2f}")
        leads = (rounds.lead("", each, _OURS, [name]) for each in times.values())
        return [name, *map("{}; {}".format, figures, leads), f"{statistics.median(shares[name]):.3f}"]

    header = ["", "1 client, tokens/s", "8 clients", "1,000-token prompt, s", "A later turn, as a share of that"]
    rounds.print_table("SmolLM2-135M; int8's lead", header, list(map(row, rivals)))
    return [rounds.lead(f"SmolLM2, {work}", each, _OURS, list(peers)) for work, each in times.items()]


def perplexity(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    """As llama.cpp measures it: over the second half of each chunk of the texts, which are joined."""
    model, text = hub.download(_MODEL), " ".join(random.Random(0).sample([each.strip() for each in texts], 400))
    (home / "text.txt").write_text(text)
    ids = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    command = [
        _LLAMA / "build/bin/llama-perplexity",
        "-m",
        _gguf(model, home),
        "-f",
        home / "text.txt",
        "-t",
        options.threads,
    ]
    done = subprocess.run(
        [*map(str, command), "-c", str(_CONTEXT), "--chunks", str(_CHUNKS)], capture_output=True, text=True
    )
    rows = [["llama.cpp, Q8_0", re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1]]]
    for precision in ("float32", "int16", "int8"):
        served = ModelSpec(model, Settings(precision=precision, threads=options.threads))
        report = start_engine(served, Plan("eager"), int).ready.startup_report
        native = start_engine(served, Plan("native", report), int)
        runner, losses = native.scheduler._runner, []
        for start in range(0, _CHUNKS * _CONTEXT, _CONTEXT):
            entry = CacheEntry(ids[start : start + _CONTEXT], [])
            while entry.pending > 1:
                [logits] = runner([(entry, 1 if entry.cached else _CONTEXT // 2 + 1)])
                losses.append(logits.total - float(logits.whole()[entry.ids[entry.cached]]))
            runner.kv_cache.release(entry)
        rows.append([f"safeserve, {native.ready.info.precision}", f"{math.exp(statistics.fmean(losses)):.2f}"])
    rounds.print_table("SmolLM2-135M: perplexity", ["", ""], rows)
    return []


def first_start(options: Namespace, texts: list[str], home: Path) -> list[Lead]:
    model = hub.download(_MODEL)

    def start(precision: str, modes: tuple[str, ...], turn: int) -> float:
        cache, began = home / f"empty-{precision}-{len(modes)}-{turn}", time.perf_counter()
        settings = Settings(threads=options.threads, cache_dir=str(cache), compile=modes, precision=precision)
        with contextlib.closing(Supervisor(ModelSpec(model, settings))) as supervisor:
            supervisor.wait_until_ready()
            harness.wait_for(lambda: supervisor.status()["settled"], 900, "the ladder")
            if (mode := supervisor.status()["mode"]) != (modes or ["native"])[0]:
                raise SystemExit(f"it settled on {mode}")
            return time.perf_counter() - began

    rows = []
    for precision in ("auto", "int8"):
        runs = {
            name: functools.partial(start, precision, modes) for name, modes in (("eager", ("eager",)), ("native", ()))
        }
        times = rounds.interleave(runs, min(options.rounds, 2))
        seconds = (f"{statistics.median(each):.1f}" for each in times.values())
        rows.append([precision, *seconds, rounds.lead("", times, "eager", ["native"])])
    rounds.print_table(
        "SmolLM2-135M with an empty cache: seconds until it serves", ["", "eager", "native", "Ratio"], rows
    )
    return []
