"""A generator's steps in the mode native, each against a plainer way, on two layers of Llama-3-8B's shape."""

import dataclasses
import functools
import statistics
import time
from unittest import mock

import torch

from safeserve.core.settings import Settings
from safeserve.engine.generator.kv_cache import BLOCK, CacheEntry
from safeserve.engine.main import start_engine
from safeserve.engine.modes import CudaGraphs, Eager
from safeserve.engine.native.on_torch import attention
from safeserve.engine.native.on_torch.cached_attention import CachedAttention
from safeserve.ipc.messages import ModelSpec, Plan
from small_models import save_generator


def _parts(rows, length, count):
    """Each has blocks of its own. What they hold makes no difference to the time."""
    blocks = length // BLOCK
    owned = [list(range(1 + row * blocks, 1 + (row + 1) * blocks)) for row in range(rows)]
    return [(CacheEntry([5] * length, [], cached=length - count, blocks=own), count) for own in owned]


def _with_folded_heads(asking, seen, query, key, value, causal):
    groups = query.shape[1] // key.shape[1]
    folded = query.unflatten(1, (-1, groups)).transpose(1, 2).flatten(0, 1)
    output = attention.flash(attention.Spans(asking.offsets * groups, groups), seen, folded, key, value, causal)
    return output.unflatten(0, (-1, groups)).transpose(1, 2).flatten(1, 2)


def _in_place(cached, layer, slots):
    """The answers are wrong, and the time shows what a kernel that read the KV cache in place could gain."""
    return [each[: len(slots)] for each in cached.cache[2 * layer : 2 * layer + 2]]


def _changed(runner, **kernels):
    """It captures graphs of its own."""
    changed = dataclasses.replace(runner.attention, **kernels)
    return dataclasses.replace(runner, attention=changed, mode=CudaGraphs(Eager(changed.decode), runner.device))


def _race(ours, other, parts, rounds):
    turns = []
    for _ in range(1 + rounds):  # The first warms up.
        turn = []
        for runner in (ours, other):
            started = time.perf_counter()
            runner.run(parts)
            turn.append(time.perf_counter() - started)
        turns.append(turn)
    return {
        "milliseconds": round(1000 * statistics.median(own for own, _ in turns[1:]), 3),
        "times_as_fast": round(statistics.median(theirs / own for own, theirs in turns[1:]), 2),
    }


def run(folder, width=4096, layers=2, longest=8192, rounds=20):
    heads = max(4, width // 128)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "intermediate_size": width * 7 // 2}
    save_generator(folder, "llama", width, longest, torch.float16, num_hidden_layers=layers, **sizes)
    budgets = {"max_total_tokens": longest, "max_batch_total_tokens": 16 * longest}
    model = ModelSpec(folder, Settings(device="cuda", cache_dir=str(folder / "cache"), **budgets))
    report = start_engine(model, Plan("eager"), lambda: None).ready.startup_report
    started = start_engine(model, Plan("native", report), lambda: None)
    runner = started.scheduler._narrow._runner
    race = functools.partial(_race, runner, rounds=rounds)
    lone, prompt, crowd = _parts(1, longest, 1), _parts(1, longest, longest // 4), _parts(64, longest // 4, 1)

    others = {  # They all live to the end, since destroying a graph frees a workspace that the rest still use.
        "masks": _changed(runner, prefill_kernel=None),
        "no graph": dataclasses.replace(runner, mode=CudaGraphs(Eager(runner.attention.decode), runner.device)),
        "no copy": _changed(runner),
        "folded": _changed(runner, decode_kernel=_with_folded_heads),
    }
    others["no graph"].mode.seal()
    with mock.patch.object(CachedAttention, "_gather", _in_place):
        others["no copy"].run(crowd)
    figures = {
        "a long prompt's last quarter, against masks": race(others["masks"], prompt),
        "64 sequences, against no graph": race(others["no graph"], crowd),
        "64 sequences, against keys that are not gathered": race(others["no copy"], crowd),
    }
    if runner.attention.decode_kernel is attention.flash:
        figures["one long sequence, against folded heads"] = race(others["folded"], lone)
    return {"attention": started.ready.info.attention, "graphs": started.ready.gpu.graphs, "figures": figures}
