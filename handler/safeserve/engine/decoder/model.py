"""A generator on its device, with its budgets and its pool."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safeserve.checkpoint import budgets
from safeserve.core.errors import StartError
from safeserve.core.jobs import Decoding, Job
from safeserve.core.modes import Need
from safeserve.diagnostics import catalogue
from safeserve.engine import heartbeat, memory, precision, probing
from safeserve.engine.decoder.attention import Pooled, Stepper
from safeserve.engine.decoder.kv_cache import Pool
from safeserve.engine.decoder.probe import Probe
from safeserve.engine.decoder.prompts import Generation
from safeserve.engine.decoder.runner import Runner, usual_prefill
from safeserve.engine.decoder.scheduler import Scheduler
from safeserve.engine.interface import Setup, Workload
from safeserve.engine.kernels import quantize
from safeserve.engine.modes import Aot, Mode
from safeserve.engine.precision import Error
from safeserve.ipc.messages import Failure, Traits
from safeserve.tasks.base import TRIAL

POOLED, GENERATE = "pooled", "generate"
_LENGTHS = [1, 3, 9, 20]


class Generator(Workload):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        loaded_as = setup.traits.loaded_as if setup.traits else _loaded_as(setup)
        self._loaded_as, self.task = loaded_as, self._load(loaded_as)
        self.eager: Runner | None = None
        if setup.traits is None:
            self.traits = self._decide()
        else:
            self.traits = setup.traits
            assert self.traits.budgets
            self.task.budgets = self.traits.budgets
            self._probe = Probe(self.task, setup.device, self._lengths() if setup.trying else _LENGTHS[:2])
            if self.traits.precision in quantize.INTEGERS:
                self._convert(self.traits.precision)
                self._probe.rounding = self.traits.rounding[0]
            if self.traits.layout == POOLED:
                self._make_runner(*self._make_stepper())

    def lower(self, precision: str) -> Error:
        if self._setup.settings.model_parallel:
            raise NotImplementedError("the model is spread over devices (model_parallel)")
        self._convert(precision)
        return self._probe.measure()

    def seconds(self) -> list[float]:
        return probing.race([self._probe.stock_load()])[0]

    def restore(self) -> None:
        self.task.model = None  # frees the old weights first
        self.task.model = self._load(self._loaded_as).model

    def _load(self, dtype: str) -> Generation:
        task = Generation(self._setup.checkpoint, self._setup.settings, dtype, _placement(self._setup))
        if not self._setup.settings.model_parallel:
            task.model.to(self._setup.device.target)
        memory.detach_from_files(task.model)
        return task

    def _convert(self, precision: str) -> None:
        if precision == "int16":
            self.load_kernel()
        quantize.convert(self.task.model, precision, self._setup.device, self._probe.read)

    @property
    def slowest_step(self) -> float:
        return self._probe.slowest_step

    def prove(self, mode: Mode | None, thorough: bool = False) -> None:
        if (runner := self._runner(mode)) and self.eager:
            if mode:  # First, since compilers tune for the first shape that they see.
                self._probe.check_shapes(runner, self.eager, thorough=False)
            self._probe.check(runner)
            if mode and thorough:
                self._probe.check_shapes(runner, self.eager, thorough)

    def loads(self, mode: Mode | None) -> list[Callable[[], object]]:
        return self._probe.loads(runner) if (runner := self._runner(mode)) else []

    def export(self) -> Any:
        assert self.eager
        grid, table = self._probe.made_up_step(self.eager, 8, 64, 0)
        inputs = [
            torch.from_numpy(each.copy()).to(self._setup.device.target) for each in (grid, table[:, :64], np.arange(3))
        ]
        self.lay_in_panels(self.eager.stepper)
        free = torch.export.Dim.DYNAMIC
        shapes = ({1: free}, {1: free}, {0: free}, [{0: free} for _ in self.state])
        return torch.export.export(self.eager.stepper, (*inputs, self.state), dynamic_shapes=shapes, strict=False)

    def scheduler(self, mode: Mode | None, beat: Callable[[], None]) -> Scheduler:
        heartbeat.between_layers(self.task.model, beat)  # for generate(), and for an encoder-decoder's encoder
        if runner := self._runner(mode):
            runner = dataclasses.replace(runner, beat=beat)
        return Scheduler(self.task, self._setup.device, runner, mode is None, beat)

    def _runner(self, mode: Mode | None) -> Runner | None:
        if mode and self.eager:
            return dataclasses.replace(
                self.eager, forward=mode, bucketed=self._setup.bucketed, reads_prompts=isinstance(mode, Aot)
            )
        return self.eager

    def _lengths(self) -> list[int]:
        """Of the probe's prompts. The last fills a step."""
        step = usual_prefill(self._setup.device)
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

    def _make_runner(self, stepper: Stepper, shapes: list[torch.Size]) -> Runner:
        pool = Pool(shapes, stepper.dtype, self.task.budgets.max_batch_total_tokens, self._setup.device)
        self.network, self.state = Pooled(stepper, pool.tensors), pool.tensors
        self.eager = Runner(self.task, self._setup.device, stepper, pool, self.network)
        return self.eager

    def _decide(self) -> Traits:
        task, device, reason = self.task, self._setup.device, None
        try:
            numbers = sum(shape.numel() for shape in self._make_stepper()[1])
        except Exception as error:  # An architecture that cannot take our attention may say so in any way at all.
            reason, config = _reason(error), task.model.config
            numbers = 2 * getattr(config, "num_hidden_layers", 24) * getattr(config, "hidden_size", 2048)
        token_bytes = numbers * torch.finfo(task.model.dtype).bits // 8
        room, step = device.free_memory(self._setup.settings.model_parallel) / token_bytes, usual_prefill(device)
        limits = task.budgets = budgets.work_out(task.source, task.target, self._setup.settings, room, step)
        self._probe = Probe(task, device, self._lengths())
        weights = sum(tensor.numel() * tensor.element_size() for tensor in task.model.parameters())
        suits_kernel, asked = quantize.suits_kernel(task.model, device), self._setup.settings.precision
        passed, trials = precision.choose(self, self._setup, []) if asked in quantize.INTEGERS else (None, [])
        chosen = passed.precision if passed else self._loaded_as
        self._probe.rounding = (passed.error if passed else None) or 0.0
        if reason is None:
            try:
                runner = self._make_runner(*self._make_stepper())
                self._probe.check(runner)
                self._probe.check_shapes(runner, runner, thorough=False)
            except Exception as error:
                if not device.usable():
                    raise
                reason, self.eager, self.state, self.network = _reason(error), None, [], task.model
        cause = f"this model runs through generate(), which is not compiled, because {reason}"
        return Traits(
            task=task.name,
            precision=chosen,
            precisions=trials,
            loaded_as=self._loaded_as,
            rounding=(self._probe.rounding, 0.0),
            kernel=self.kernel_for(chosen, suits_kernel and not reason),
            trial=Job([TRIAL], list(Decoding({"max_new_tokens": 2}).copies())),
            layout=GENERATE if reason else POOLED,
            max_tokens=limits.max_input_tokens,
            warnings=task.warnings + precision.warnings(trials, asked, chosen),
            memory=weights + token_bytes * limits.max_batch_total_tokens // 2,
            budgets=limits,
            obstacle=Failure(cause, "Nothing needs mending.", Need.NETWORK) if reason else None,
        )


def _reason(error: Exception) -> str:
    if isinstance(error, NotImplementedError):
        return str(error)
    cause = (
        error.failure.cause
        if isinstance(error, probing.Rejected)
        else catalogue.diagnose(catalogue.describe(error)).cause
    )
    return f"the shared cache failed its probe ({cause})"


def _loaded_as(setup: Setup) -> str:
    """The checkpoint's own, since a lower one would change the text. If the device only emulates that, float32."""
    if (asked := setup.settings.precision) not in ("auto", "int8"):
        return "float32" if asked == "int16" else asked
    config = setup.checkpoint.config
    saved = config.get("dtype") or config.get("torch_dtype")
    if saved not in ("bfloat16", "float16"):
        return "float32"
    shapes = setup.checkpoint.weights.shapes  # With 4 bits, a number holds two weights.
    widened = sum((8 if f"{name}.quant_map" in shapes else 4) * math.prod(shape) for name, shape in shapes.items())
    fits = 1.5 * widened < setup.device.free_memory(setup.settings.model_parallel)
    return "float32" if fits and saved not in setup.device.lower_precisions() else saved


def _placement(setup: Setup) -> dict[str, Any]:
    settings = setup.settings
    if not settings.model_parallel:
        return {}
    try:
        import accelerate  # noqa: F401
    except ImportError:
        raise StartError("model_parallel needs accelerate. Run: pip install accelerate") from None
    limits: dict[int | str, Any] = {
        int(place) if place.isdecimal() else place: size
        for place, _, size in (each.partition("=") for each in settings.max_memory)
    }
    if setup.device.name == "cpu":
        limits = {"cpu": limits.get("cpu", int(setup.device.free_memory()))}
    # Named after the spare, so that an engine writes over what the one before it left.
    offload = Path(tempfile.gettempdir(), f"safeserve-offload-{os.getppid()}")
    offload.mkdir(mode=0o700, exist_ok=True)
    if offload.is_symlink() or offload.stat().st_uid != os.getuid():
        raise StartError(f"{offload} belongs to someone else. Set TMPDIR to a private folder.")
    return {"device_map": "auto", "max_memory": limits or None, "offload_folder": str(offload)}
