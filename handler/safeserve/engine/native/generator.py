"""A generator in the mode native. on_torch/generator.py has the runner for a GPU and for 16-bit floats."""

import functools
from dataclasses import dataclass

import numpy as np

from safeserve.checkpoint import budgets
from safeserve.core.layouts import POOLED
from safeserve.core.settings import Settings
from safeserve.core.tolerances import Deviation
from safeserve.engine.cpu import Cpu, zero_floats
from safeserve.engine.generator import logits
from safeserve.engine.generator.beams import BeamSearch
from safeserve.engine.generator.kv_cache import BLOCK, SPARE_SLOTS, KVCache
from safeserve.engine.generator.probe import GeneratorProbe
from safeserve.engine.generator.prompts import GenerationTask
from safeserve.engine.generator.runner import GeneratorRunner, Part, default_prefill_tokens, new_tokens
from safeserve.engine.generator.scheduler import GeneratorScheduler
from safeserve.engine.modes import Native
from safeserve.engine.native.answers import GeneratorAnswers
from safeserve.engine.native.loading import NativeModel, NativeSetup, cpu_operations
from safeserve.engine.native.on_numpy import Cached, Texts
from safeserve.families.family import Family
from safeserve.families.operations import Tokens
from safeserve.ipc.messages import ModelInfo


@dataclass(frozen=True, kw_only=True)
class _CpuRunner(GeneratorRunner):
    def run(self, parts: list[Part]) -> list[logits.Logits]:
        ids, positions, wanted = new_tokens(parts)
        blocks = np.full((len(parts), positions.max() // BLOCK + 1), -1)
        for row, (entry, count) in enumerate(parts):
            used = (entry.cached + count - 1) // BLOCK + 1
            blocks[row, :used] = np.array(entry.blocks)[np.arange(used)]
        # The kernel trusts these.
        if positions.max() >= self.task.budgets.max_total_tokens or blocks.max() * BLOCK >= self.kv_cache.size:
            raise IndexError("a sequence lies outside the KV cache")
        cached = Cached(self.kv_cache.tensors, np.array([entry.cached for entry, _ in parts]), blocks)
        texts = Texts(np.cumsum([0, *(count for _, count in parts)]), cached)
        output = self.mode(Tokens(ids, positions, np.zeros_like(ids), texts, wanted))
        return [logits.summarize(row[: self.task.vocabulary]) for row in output]


class NativeGeneratorModel(NativeModel):
    _plain: GeneratorRunner | None = None  # what the largest steps are compared with, where that is another runner

    def __init__(self, setup: NativeSetup, stored: GeneratorAnswers, precision: str) -> None:
        self._setup, self._samples, self._precision = setup, stored.samples, precision
        self._task = GenerationTask(stored.traits, setup.tokenizer.stock, setup.checkpoint, setup.settings)
        self._runner = self._make_runner(setup.family())

    def _make_runner(self, family: Family) -> GeneratorRunner:
        setup, task, device, shapes = self._setup, self._task, Cpu(), slot_shapes(family)
        operations = cpu_operations(setup, family, self._precision)
        self.set_threads = operations.set_threads
        task.budgets = setup.budgets or budgets_on_cpu(task, family, setup.settings)
        kv_cache = KVCache(shapes, zero_floats, task.budgets.max_batch_total_tokens, device.idle_cache_tokens)
        mode = Native(functools.partial(operations.run, family))
        return _CpuRunner(task=task, device=device, kv_cache=kv_cache, mode=mode)

    def describe(self) -> ModelInfo:
        return self._task.describe(self._precision, POOLED)

    def prove(self, allowed: Deviation, waiting: bool, thorough: bool) -> Deviation:
        fitting = [each for each in self._samples if len(each.ids) <= self._task.budgets.max_total_tokens]
        probe = GeneratorProbe(fitting[:2] if waiting else fitting, self._precision)
        deviation = probe.check(self._runner, allowed)
        if self._plain:
            probe.check_shapes(self._runner, self._plain, thorough=True)
        self._runner.mode.seal()
        self.slowest_step = probe.slowest_step
        return deviation

    def scheduler(self) -> GeneratorScheduler:
        runner = self._runner
        return GeneratorScheduler(
            self._task, runner.device, runner, self._setup.beat, functools.partial(BeamSearch, runner)
        )


def budgets_on_cpu(task: GenerationTask, family: Family, settings: Settings) -> budgets.Budgets:
    room = max(0, Cpu().free_memory() / (4 * np.prod(slot_shapes(family), axis=1).sum()) - SPARE_SLOTS)
    return budgets.work_out(None, task.target, settings, room, default_prefill_tokens(Cpu()))


def slot_shapes(family: Family) -> list[tuple[int, ...]]:
    """Of one token's keys and values in each layer."""
    return [(family.attention.key_heads, family.attention.size)] * (2 * family.layers)
