"""A generator on its device, with its budgets and its KV cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from safeserve.checkpoint import budgets
from safeserve.checkpoint.bounds import Bounds
from safeserve.core.errors import Failure, FatalError
from safeserve.core.layouts import GENERATE, POOLED
from safeserve.core.modes import EAGER, Need
from safeserve.core.tolerances import INTEGERS, Deviation
from safeserve.engine import memory, probing
from safeserve.engine.generator.kv_cache import SPARE_SLOTS, KVCache
from safeserve.engine.generator.probe import GeneratorProbe, GeneratorSample, deviation, made_up_step
from safeserve.engine.generator.runner import default_prefill_tokens
from safeserve.engine.generator.samples import SHORT, BrokenOutput, prompt_lengths, take_sample
from safeserve.engine.generator.scheduler import GeneratorScheduler
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Eager, Mode
from safeserve.engine.native.answers import Answers, GeneratorAnswers
from safeserve.engine.native.kernels import panels
from safeserve.engine.stock import quantize, watch
from safeserve.engine.stock.generator import placement
from safeserve.engine.stock.generator.attention import CachedStepper, Stepper
from safeserve.engine.stock.generator.generate_fallback import GenerateFallback
from safeserve.engine.stock.generator.runner import StockGeneratorRunner
from safeserve.engine.stock.generator.sharded_runner import on_every_shard
from safeserve.engine.stock.generator.task import StockTask
from safeserve.engine.stock.interface import Setup, StockModel
from safeserve.engine.stock.precision import PrecisionChooser
from safeserve.engine.tokens.tokenizer import Tokenizer
from safeserve.ipc.messages import ModelInfo


class StockGeneratorModel(StockModel):
    def __init__(self, setup: Setup, dtype: str | None = None) -> None:
        self._setup = setup
        self._dtype = dtype or placement.natural_dtype(setup)
        self.task = self._load()
        self._runner: StockGeneratorRunner | None = None  # None: every request runs through generate()
        self.network, self.state = self.task.model, []
        self._taken: dict[int, GeneratorSample] = {}
        if not dtype and self._dtype == "float16" and self._overflows():
            self._dtype, self._taken = placement.wider_dtype(setup), {}
            del self.network, self.task  # frees the old weights first
            self.task = self._load()
            self.network = self.task.model
            self.task.traits.warnings.append(f"The model overflows float16, so it runs in {self._dtype}.")

    def _overflows(self) -> bool:
        self._set_budgets()
        try:
            self._samples(self._lengths())
        except BrokenOutput:
            return True
        return False

    def record(self) -> Answers:
        task = self.task
        self._set_budgets()
        outputs = GeneratorAnswers(task.traits, self._samples(self._lengths()))
        # int16 is as small as the checkpoint's bfloat16, and more exact. Any other would lose bits.
        checkpoint = self._setup.checkpoint
        lower = checkpoint.saved_dtype == "bfloat16" and not panels.is_tiny(checkpoint.weights.shapes)
        tokenizer = Tokenizer(task.tokenizer, Bounds(task.traits.readable, 0, 0, task.target.most, 0))
        return Answers.record(task.model.config, tokenizer, True, [], "int16" if lower else "float32", outputs)

    def decide(self, chooser: PrecisionChooser) -> ModelInfo:
        task, settings = self.task, self._setup.settings
        reason, token_bytes = self._set_budgets()
        self._probe = GeneratorProbe(self._samples(self._lengths()), self._dtype)
        weights = sum(tensor.numel() * tensor.element_size() for tensor in task.model.parameters())
        passed, trials = chooser.choose(self, []) if settings.precision in INTEGERS else (None, [])
        chosen = passed.precision if passed else self._dtype
        self._probe.rounding = passed.deviation.vectors if passed else 0.0
        reason = reason or self._try_kv_cache()
        if reason and task.sharded:
            raise FatalError(f"The model cannot be sharded, because {reason}. Use model_parallel instead of num_shard.")
        cause = f"the stock model runs through generate(), which is not compiled, because {reason}"
        self.info = dataclasses.replace(
            task.describe(chosen, GENERATE if reason else POOLED),
            precisions=trials,
            loaded_as=self._dtype,
            rounding=Deviation(self._probe.rounding, 0.0),
            layout_reason=reason,
            warnings=task.traits.warnings + chooser.warnings(trials, chosen),
            memory=weights,
            working_memory=token_bytes * (task.budgets.max_batch_total_tokens + SPARE_SLOTS) // 2,
            obstacle=Failure(cause, "This needs no action.", Need.NETWORK) if reason else None,
        )
        return self.info

    def _set_budgets(self) -> tuple[str | None, int]:
        """Returns why the model cannot share a KV cache, if it cannot, and the bytes that a token takes in one."""
        task, reason = self.task, None
        try:
            numbers = sum(shape.numel() for shape in self._make_stepper()[1])
        except Exception as error:  # An architecture that cannot take our attention may say so in any way at all.
            reason, config = _reason(error), task.model.config
            numbers = 2 * getattr(config, "num_hidden_layers", 24) * getattr(config, "hidden_size", 2048)  # at most
        token_bytes = numbers * torch.finfo(task.model.dtype).bits // 8
        room = max(0, placement.free_memory(self._setup) / token_bytes - SPARE_SLOTS)
        step = default_prefill_tokens(self._setup.device)
        task.budgets = budgets.work_out(task.traits.source, task.target, self._setup.settings, room, step)
        return reason, token_bytes

    def _samples(self, lengths: list[int]) -> list[GeneratorSample]:
        last_logits = functools.partial(self.task.last_logits, device=self._setup.device.target)
        self._taken |= {each: take_sample(self.task, last_logits, each) for each in lengths if each not in self._taken}
        return [self._taken[each] for each in lengths]

    def follow(self, info: ModelInfo, mode: str) -> None:
        assert info.budgets
        self.info, self.task.budgets = info, info.budgets
        self._probe = GeneratorProbe(self._samples(SHORT[:2] if mode == EAGER else self._lengths()), self._dtype)
        if info.precision in INTEGERS:
            self._convert(info.precision)
            self._probe.rounding = info.rounding.vectors
        if info.layout == POOLED:
            self._make_runner()

    def lower(self, precision: str) -> Deviation:
        if self._setup.settings.model_parallel:
            raise NotImplementedError("the model is spread over devices (model_parallel)")
        self._convert(precision)
        samples, device = self._probe.samples, self._setup.device.target
        logits = np.concatenate(
            [self.task.last_logits(source, ids, len(rows), device) for source, ids, rows in samples]
        )
        if not np.isfinite(logits.max(axis=1)).all():
            raise FloatingPointError("the model's output is not finite")
        return deviation(logits, np.concatenate([sample.logits for sample in samples]))

    def restore(self) -> None:
        del self.network, self.task.model  # frees the old weights first
        self.network = self.task.model = self._load().model

    def _load(self) -> StockTask:
        task = StockTask(self._setup.checkpoint, self._setup.settings, self._dtype, placement.placement(self._setup))
        if not self._setup.settings.model_parallel and not task.sharded:
            task.model.to(self._setup.device.target)
        memory.detach_from_files(task.model)
        placement.guard_layers_on_disk(task.model, self._setup.checkpoint.weights.files)
        return task

    def _convert(self, precision: str) -> None:
        self.load_kernels(precision)
        device = self._setup.device
        quantize.convert(self.task.model, precision, device, functools.partial(self.task.read_text, device.target))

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
        assert self._runner
        runner = dataclasses.replace(self._runner, mode=mode)
        past = self._probe.past(runner)
        return [functools.partial(runner.run, made_up_step(runner, past, *shape, 0)) for shape in ((1, 64), (8, 512))]

    def export(self) -> Any:
        assert self._runner
        grid, table, _ = self._runner.lay_out(made_up_step(self._runner, self._probe.past(self._runner), 8, 64, 0))
        inputs = [self._setup.device.upload(each) for each in (grid, table, np.arange(3))]
        free = torch.export.Dim.DYNAMIC
        shapes = ({1: free}, {1: free}, {0: free}, [{0: free} for _ in self.state])
        return torch.export.export(self._runner.stepper, (*inputs, self.state), dynamic_shapes=shapes, strict=False)

    def scheduler(self, mode: Mode, beat: Beat) -> GeneratorScheduler:
        watch.between_layers(self.task.model, beat)  # for generate(), and for an encoder-decoder's encoder
        device, runner = (
            self._setup.device,
            dataclasses.replace(self._runner, mode=mode, beat=beat) if self._runner else None,
        )
        stepping = on_every_shard(runner, self._setup.shards) if runner and self._setup.shards else runner
        return GeneratorScheduler(
            self.task, device, stepping, beat, functools.partial(GenerateFallback, self.task, device)
        )

    def _lengths(self) -> list[int]:
        return prompt_lengths(self.task, self._setup.device)

    def _make_stepper(self) -> tuple[Stepper, list[torch.Size]]:
        if self._setup.settings.model_parallel:
            raise NotImplementedError("it is spread over devices (model_parallel)")
        stepper = Stepper(self.task.model, self.task.first_position)
        with torch.no_grad():
            if not (shapes := stepper.slot_shapes(self._setup.device.target)):
                raise NotImplementedError("it has no attention that can be replaced")
        return stepper, shapes

    def _make_runner(self) -> StockGeneratorRunner:
        stepper, shapes = self._make_stepper()
        task, device = self.task, self._setup.device
        zeros = functools.partial(device.zeros, dtype=task.model.dtype)
        kv_cache = KVCache(shapes, zeros, task.budgets.max_batch_total_tokens, device.idle_cache_tokens)
        self.network, self.state = CachedStepper(stepper, kv_cache.tensors), kv_cache.tensors
        self._runner = StockGeneratorRunner(
            task=task,
            device=device,
            kv_cache=kv_cache,
            mode=Eager(self.network),
            window=task.traits.window,
            stepper=stepper,
        )
        return self._runner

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
