"""A generator on its device, with its budgets and its KV cache."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from safeserve.checkpoint import budgets
from safeserve.checkpoint.families import why_generator_is_not_native
from safeserve.core.errors import Failure, FatalError
from safeserve.core.jobs import Job
from safeserve.core.layouts import GENERATE, POOLED
from safeserve.core.modes import EAGER, Need
from safeserve.core.options import SamplingParams
from safeserve.core.tolerances import Deviation
from safeserve.engine import memory, probing, racing, watch
from safeserve.engine.decoder import placement
from safeserve.engine.decoder.attention import CachedStepper, Stepper
from safeserve.engine.decoder.kv_cache import SPARE_SLOTS, KVCache
from safeserve.engine.decoder.probe import Probe
from safeserve.engine.decoder.prompts import GenerationTask
from safeserve.engine.decoder.runner import Runner, default_prefill_tokens
from safeserve.engine.decoder.scheduler import Scheduler
from safeserve.engine.decoder.sharded_runner import on_every_shard
from safeserve.engine.decoder.stock_runner import StockRunner
from safeserve.engine.heartbeat import Beat
from safeserve.engine.interface import LoadedModel, Setup
from safeserve.engine.kernels import quantize
from safeserve.engine.modes import Eager, Mode
from safeserve.engine.precision import PrecisionChooser
from safeserve.ipc.messages import ModelInfo
from safeserve.tasks.base import TRIAL

_LENGTHS = [1, 3, 9, 20]


class DecoderModel(LoadedModel):
    def __init__(self, setup: Setup, dtype: str | None = None) -> None:
        self._setup = setup
        self._dtype = dtype or placement.natural_dtype(setup)
        self._widened = self._dtype == "float32" and placement.has_faster_than_bfloat16(setup)
        self._builder = ThreadPoolExecutor(1)
        if self._widened:  # int16 will need them, and the compiler can work while the weights are read.
            self._builder.submit(setup.kernels)
        self.task = self._load()
        self._runner: Runner | None = None  # None: every request runs through generate()
        self.network, self.state = self.task.model, []

    def decide(self, chooser: PrecisionChooser) -> ModelInfo:
        task, device, settings = self.task, self._setup.device, self._setup.settings
        reason = None  # why the model cannot share a KV cache
        try:
            numbers = sum(shape.numel() for shape in self._make_stepper()[1])
        except Exception as error:  # An architecture that cannot take our attention may say so in any way at all.
            reason, config = _reason(error), task.model.config
            numbers = 2 * getattr(config, "num_hidden_layers", 24) * getattr(config, "hidden_size", 2048)  # at most
        token_bytes = numbers * torch.finfo(task.model.dtype).bits // 8
        room = max(0, placement.free_memory(self._setup) / token_bytes - SPARE_SLOTS)
        task.budgets = budgets.work_out(task.source, task.target, settings, room, default_prefill_tokens(device))
        self._probe = Probe(task, device, self._lengths())
        weights = sum(tensor.numel() * tensor.element_size() for tensor in task.model.parameters())
        suits_kernels = quantize.suits_kernels(task.model, device)
        self._builder.shutdown()
        automatic = (
            ["int16"] if self._widened and settings.precision == "auto" and not quantize.is_tiny(task.model) else []
        )
        passed, trials = (
            chooser.choose(self, automatic, race=False)
            if automatic or settings.precision in quantize.INTEGERS
            else (None, [])
        )
        chosen = passed.precision if passed else self._dtype
        self._probe.rounding = passed.deviation.vectors if passed else 0.0
        reason = reason or self._try_kv_cache()
        if reason and task.sharded:
            raise FatalError(f"The model cannot be sharded, because {reason}. Use model_parallel instead of num_shard.")
        has_native = not settings.model_parallel and not why_generator_is_not_native(self._setup.checkpoint)
        cause = f"the stock model runs through generate(), which is not compiled, because {reason}"
        self.info = ModelInfo(
            task=task.name,
            precision=chosen,
            precisions=trials,
            loaded_as=self._dtype,
            rounding=Deviation(self._probe.rounding, 0.0),
            kernels=self._kernels_for(chosen, suits_kernels and not task.sharded and (has_native or not reason)),
            trial=Job([TRIAL], SamplingParams({"max_new_tokens": 2}).copies()),
            layout=GENERATE if reason else POOLED,
            layout_reason=reason,
            max_tokens=task.budgets.max_input_tokens,
            warnings=task.warnings + chooser.warnings(trials, chosen),
            memory=weights,
            working_memory=token_bytes * (task.budgets.max_batch_total_tokens + SPARE_SLOTS) // 2,
            budgets=task.budgets,
            obstacle=Failure(cause, "This needs no action.", Need.NETWORK) if reason else None,
        )
        return self.info

    def follow(self, info: ModelInfo, mode: str) -> None:
        assert info.budgets
        self.info, self.task.budgets = info, info.budgets
        self._probe = Probe(self.task, self._setup.device, _LENGTHS[:2] if mode == EAGER else self._lengths())
        if info.precision in quantize.INTEGERS:
            self._convert(info.precision)
            self._probe.rounding = info.rounding.vectors
        if info.layout == POOLED:
            self._make_runner()

    def lower(self, precision: str) -> Deviation:
        if self._setup.settings.model_parallel:
            raise NotImplementedError("the model is spread over devices (model_parallel)")
        self._convert(precision)
        return self._probe.measure()

    def seconds(self) -> list[float]:
        return racing.race([self._probe.timed_call()])[0]

    def restore(self) -> None:
        del self.network, self.task.model  # frees the old weights first
        self.network = self.task.model = self._load().model

    def _load(self) -> GenerationTask:
        task = GenerationTask(
            self._setup.checkpoint, self._setup.settings, self._dtype, placement.placement(self._setup)
        )
        if not self._setup.settings.model_parallel and not task.sharded:
            task.model.to(self._setup.device.target)
        memory.detach_from_files(task.model)
        placement.guard_layers_on_disk(task.model, self._setup.checkpoint.weights.files)
        return task

    def _convert(self, precision: str) -> None:
        if precision == "int16":
            self.load_kernels()
        quantize.convert(self.task.model, precision, self._setup.device, self._probe.calibrate)

    @property
    def slowest_step(self) -> float:
        return self._probe.slowest_step

    def prove(self, mode: Mode, thorough: bool = False) -> None:
        if self._runner is None:
            return
        runner = dataclasses.replace(self._runner, mode=mode)
        if mode.compiled:  # First, since compilers tune for the first shape that they see.
            self._probe.check_shapes(runner, self._runner, thorough=False)
        self._probe.check(runner)
        if thorough:
            self._probe.check_shapes(runner, self._runner, thorough)

    def timed_calls(self, mode: Mode) -> list[Callable[[], object]]:
        return self._probe.timed_calls(dataclasses.replace(self._runner, mode=mode)) if self._runner else []

    def export(self) -> Any:
        assert isinstance(self._runner, StockRunner)
        grid, table, _ = self._runner.lay_out(
            self._probe.made_up_step(self._runner, self._probe.past(self._runner), 8, 64, 0)
        )
        inputs = [self._setup.device.upload(each) for each in (grid, table, np.arange(3))]
        self._use_kernels(self._runner.stepper)
        free = torch.export.Dim.DYNAMIC
        shapes = ({1: free}, {1: free}, {0: free}, [{0: free} for _ in self.state])
        return torch.export.export(self._runner.stepper, (*inputs, self.state), dynamic_shapes=shapes, strict=False)

    def scheduler(self, mode: Mode, beat: Beat) -> Scheduler:
        watch.between_layers(self.task.model, beat)  # for generate(), and for an encoder-decoder's encoder
        runner = dataclasses.replace(self._runner, mode=mode, beat=beat) if self._runner else None
        if runner and self._setup.shards:
            runner = on_every_shard(runner, self._setup.shards)
        return Scheduler(self.task, self._setup.device, runner, beat)

    def _lengths(self) -> list[int]:
        """Of the probe's prompts. The last fills a step."""
        step = default_prefill_tokens(self._setup.device)
        longest = min(self.task.budgets.max_batch_prefill_tokens, step, self.task.window or step) - 4
        return [length for length in _LENGTHS if length < longest] + [max(1, longest)]

    def _make_stepper(self) -> tuple[Stepper, list[torch.Size]]:
        if self._setup.settings.model_parallel:
            raise NotImplementedError("it is spread over devices (model_parallel)")
        stepper = Stepper(self.task.model, self.task.first_position)
        with torch.no_grad():
            if not (shapes := stepper.slot_shapes(self._setup.device.target)):
                raise NotImplementedError("it has no attention that can be replaced")
        return stepper, shapes

    def _make_runner(self) -> Runner:
        stepper, shapes = self._make_stepper()
        kv_cache = self._make_cache(shapes)
        self.network, self.state = CachedStepper(stepper, kv_cache.tensors), kv_cache.tensors
        self._runner = StockRunner(
            task=self.task, device=self._setup.device, kv_cache=kv_cache, mode=Eager(self.network), stepper=stepper
        )
        return self._runner

    def _make_cache(self, shapes: list[torch.Size]) -> KVCache:
        return KVCache(shapes, self.task.model.dtype, self.task.budgets.max_batch_total_tokens, self._setup.device)

    def _try_kv_cache(self) -> str | None:
        """Returns the reason, if sharing a KV cache does not give the stock model's logits."""
        try:
            runner = self._make_runner()
            self._probe.check(runner)
            self._probe.check_shapes(runner, runner, thorough=False)
        except Exception as error:
            if not self._setup.device.usable():
                raise
            self._runner, self.state, self.network = None, [], self.task.model
            return _reason(error)
        return None


def _reason(error: Exception) -> str:
    if isinstance(error, NotImplementedError):
        return str(error)
    return f"the shared KV cache failed its probe ({probing.as_failure(error).cause})"
