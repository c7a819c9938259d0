"""An encoder on its device, in the layout and at the precision that the first engine settled on."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.jobs import Job, Limits
from safeserve.core.settings import Settings
from safeserve.diagnostics import catalogue, remedies
from safeserve.engine import heartbeat, memory, precision, probing
from safeserve.engine.encoder.packing import NARROWEST, Packer
from safeserve.engine.encoder.probe import Probe
from safeserve.engine.encoder.runner import Runner
from safeserve.engine.encoder.scheduler import Scheduler
from safeserve.engine.interface import Setup, Workload
from safeserve.engine.kernels import activation, attention, quantize
from safeserve.engine.modes import Aot, Mode
from safeserve.engine.precision import EXACT, ROUNDED, Error
from safeserve.ipc.messages import PrecisionTrial, Traits
from safeserve.models.tokenizer import Tokens
from safeserve.tasks.base import LAYOUTS, SINGLE, Task
from safeserve.tasks.classification import SequenceClassification
from safeserve.tasks.embedding import Embedder
from safeserve.tasks.fill_mask import FillMask
from safeserve.tasks.question_answering import QuestionAnswering
from safeserve.tasks.setfit.task import SetFit
from safeserve.tasks.token_classification import TokenClassification

_CACHED_TOKENS = 256  # for each thread: a layer's tensors then stay near the core
_TASKS: dict[str, Callable[[Checkpoint, Settings], Task]] = {
    task_names.CLASSIFICATION: SequenceClassification,
    task_names.EMBEDDING: lambda checkpoint, _: Embedder(checkpoint),
    task_names.TAGGING: TokenClassification,
    task_names.ANSWERING: QuestionAnswering,
    task_names.FILLING: FillMask,
}


class Encoder(Workload):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._task = self._load()
        longest = self._task.prepare.bounds.max_tokens
        if setup.traits is None:
            self._probe = Probe(self._task, setup.device, [longest], rounds=1)
            self.traits = self._decide()
        else:
            self.traits, self._layout = setup.traits, setup.traits.layout
            if setup.trying:
                self._probe = Probe(self._task, setup.device, self._packer().widths() if setup.bucketed else [longest])
            else:  # Requests are waiting, and the first engine has already probed the longest text.
                self._probe = Probe(self._task, setup.device, [], rounds=1)
            self._convert(self.traits.precision)
        self.eager = self._eager()
        self.network, self.state = self.eager.forward, []

    @property
    def slowest_step(self) -> float:
        return self._probe.slowest_step

    def prove(self, mode: Mode | None, thorough: bool = False) -> None:
        self._probe.check(self._runner(mode), self._allowed(), thorough)

    def loads(self, mode: Mode | None) -> list[Callable[[], object]]:
        return self._probe.loads(self._runner(mode))

    def export(self) -> Any:
        texts, packer = self._probe.typical(), self.eager.packer
        grid = self.eager.lay_out(texts, next(packer.arrange([len(text.ids) for text in texts]))).grid
        rows = torch.export.Dim("rows", min=1, max=max(2, packer.most_rows(2)))
        width = torch.export.Dim("width", min=2 if packer.layout == SINGLE else NARROWEST, max=packer.max_tokens)
        module: Any = self.network
        self.lay_in_panels(module)
        with contextlib.ExitStack() as substitutes:
            if self.traits.kernel:
                substitutes.enter_context(attention.SkipMasked())
            if self.traits.precision in quantize.INTEGERS:
                substitutes.enter_context(activation.PolynomialGelu())
            return torch.export.export(module, (grid,), dynamic_shapes=({1: rows, 2: width},), strict=False)

    def scheduler(self, mode: Mode | None, beat: Callable[[], None]) -> Scheduler:
        runner = dataclasses.replace(self._runner(mode), beat=beat)
        if mode is None:
            heartbeat.between_layers(self._task.model, beat)
        if isinstance(mode, Aot) and self.traits.precision != "int8":  # It holds its own weights.
            del self._task.model
        return Scheduler(runner, mode is None, beat, self._setup.settings)

    def lower(self, precision: str) -> Error:
        self._convert(precision)
        return self._probe.check(self._eager(), None)

    def seconds(self) -> list[float]:
        # Only the batch counts: a lone text in eager mode measures Python, at any precision.
        return probing.race(self._probe.loads(self._eager())[1:])[0]

    def restore(self) -> None:
        self._task.model = None  # frees the old weights first
        self._task = self._load()

    def _load(self) -> Task:
        checkpoint = self._setup.checkpoint
        task = SetFit(checkpoint) if checkpoint.head else _TASKS[checkpoint.task](checkpoint, self._setup.settings)
        task.model.to(self._setup.device.target)
        memory.detach_from_files(task.model)
        return task

    def _convert(self, precision: str) -> None:
        """In place, so the probe's float32 references have to be taken first. Integers leave the head alone."""
        model = self._task.model
        if precision == "int16":
            self.load_kernel()
        part = model.base_model if precision in quantize.INTEGERS else model
        quantize.convert(part, precision, self._setup.device, self._read)

    def _read(self, text: str) -> None:
        self._eager()([each for each in self._task.prepare([text], Limits()) if isinstance(each, Tokens)])

    def _packer(self) -> Packer:
        budget = self._setup.settings.batch_tokens or self._setup.device.batch_tokens
        return Packer(self._layout, self._task.prepare.bounds.max_tokens, budget)

    def _eager(self) -> Runner:
        return Runner(self._task, self._setup.device, self._packer(), self._task.network(self._layout))

    def _runner(self, mode: Mode | None) -> Runner:
        if mode is None:
            return self.eager
        packer = dataclasses.replace(self.eager.packer, bucketed=self._setup.bucketed)
        if isinstance(mode, Aot) and self._skips_masked:
            budget = self._setup.settings.batch_tokens or min(packer.budget, _CACHED_TOKENS * torch.get_num_threads())
            packer = dataclasses.replace(packer, budget=budget, row_width=_CACHED_TOKENS)
        return dataclasses.replace(self.eager, packer=packer, forward=mode)

    @functools.cached_property
    def _skips_masked(self) -> bool:
        """Whether the export has our attention. Then a wide row costs no more than its texts, and needs no padding."""
        if not self.traits.kernel:
            return False
        with attention.SkipMasked() as seen:
            self.eager(self._probe.typical()[:3])
        return seen.taken

    def _allowed(self) -> Error:
        if self.traits.precision == "float32":
            return EXACT
        if (rounding := Error(*self.traits.rounding)).within(ROUNDED):
            return ROUNDED
        # The user chose a precision that is further off. A mode may not make it much worse.
        return Error(max(ROUNDED.vectors, 2 * rounding.vectors), max(ROUNDED.scores, 2 * rounding.scores))

    def _decide(self) -> Traits:
        settings, device, model = self._setup.settings, self._setup.device, self._task.model
        weights = sum(tensor.numel() * tensor.element_size() for tensor in model.parameters())
        suits_kernel, warnings = quantize.suits_kernel(model, device), list(self._task.warnings)
        # A tiny model gains nothing on a CPU, so noise would choose, and differently at each start.
        may_round = self._task.smooth and not (device.name == "cpu" and quantize.is_tiny(model))
        del model
        rounding, chosen = self._choose_layout(warnings), settings.precision
        trials: list[PrecisionTrial] = []
        if chosen in ("auto", *quantize.INTEGERS):
            native, int16 = device.lower_precisions(), ["int16"] * suits_kernel
            # Without matrix units both do two products in a lane, and int16 is the more exact and has our kernels.
            automatic = native + int16 if device.has_matrix_units else int16 + native
            passed, trials = precision.choose(self, self._setup, automatic * may_round)
            chosen = passed.precision if passed else "float32"
            rounding = Error(passed.error or 0, passed.score_error or 0) if passed else rounding
            warnings += precision.warnings(trials, settings.precision, chosen)
        elif chosen != "float32" and not (rounding := self.lower(chosen)).within(ROUNDED):
            warnings.append(f"{chosen} {rounding}, which is more than precision=auto would accept.")
        task = self._task
        name = self._setup.checkpoint.task if settings.task == "auto" else settings.task
        return Traits(
            task=name,
            also=[each for each in (task_names.kind(name), *task.also) if each != name],
            precision=chosen,
            precisions=trials,
            layout=self._layout,
            max_tokens=task.prepare.bounds.max_tokens,
            labels=list(task.labels),
            dimensions=task.dimensions,
            trial=Job([task.trial[0]], [task.trial[1]]),
            warnings=warnings,
            memory=weights,
            rounding=rounding[:],
            kernel=self.kernel_for(chosen, suits_kernel),
        )

    def _choose_layout(self, warnings: list[str]) -> Error:
        """The densest layout that gives the stock model's numbers. Adds to `warnings`."""
        for layout in LAYOUTS[:-1]:
            self._layout = layout
            try:
                return self._probe.check(self._eager(), EXACT)
            except Exception as error:  # An architecture that cannot take a block mask may say so in any way at all.
                if not self._setup.device.usable():
                    raise
                if catalogue.is_out_of_memory(error):
                    cause = f"The {layout} layout ran out of memory in its probe, so a slower one is used."
                    warnings.append(f"{cause} {remedies.MORE_MEMORY}")
            self._setup.device.release_memory()
        self._layout = LAYOUTS[-1]
        return self._probe.check(self._eager(), EXACT)
