"""An encoder on its device, in the layout and at the precision that the first engine settled on."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from safeserve.core.protocol import Traits
from safeserve.engine import proof
from safeserve.engine.encoder import probe
from safeserve.engine.encoder.packing import LAYOUTS, PACKED, Packer
from safeserve.engine.encoder.runner import Runner
from safeserve.engine.encoder.scheduler import Scheduler
from safeserve.engine.modes import Aot, Mode
from safeserve.engine.workload import Setup, Workload
from safeserve.tasks.classification import SequenceClassification
from safeserve.tasks.setfit import SetFit
from safeserve.tasks.task import Task

_WORTH_ROUNDING = 1.1


class Encoder(Workload):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._task = self._load()
        longest = self._task.prepare.bounds.max_tokens
        if setup.traits is None:
            self._probe = probe.Probe(self._task, setup.device, [longest], rounds=1)
            self.traits = self._decide()
        else:
            self.traits = setup.traits
            if setup.trying:
                lengths = self._packer(self.traits.layout).widths() if setup.bucketed else [longest]
                self._probe = probe.Probe(self._task, setup.device, lengths)
            else:  # Requests are waiting, and the first engine has already probed the longest text.
                self._probe = probe.Probe(self._task, setup.device, [], rounds=1)
        self.eager = self._cast(self.traits.layout, self.traits.precision)
        self.network, self.state = self.eager.forward, []
        # On AVX2, oneDNN's float32 products take 1.4 times as long as MKL's for a batch, and 0.9 for a lone text.
        self.prepack = self.traits.precision != "float32" or torch.backends.cpu.get_cpu_capability() != "AVX2"

    def prove(self, mode: Mode | None, thorough: bool = False) -> None:
        self._probe.check(self._runner(mode), self._allowed(), thorough)

    def loads(self, mode: Mode | None) -> list[Callable[[], object]]:
        return self._probe.loads(self._runner(mode))

    def export(self) -> Any:
        texts, packer = self._probe.typical(), self.eager.packer
        grid = self.eager.lay_out(texts, next(packer.arrange([len(text.ids) for text in texts]))).grid
        rows = torch.export.Dim("rows", min=1, max=max(2, packer.most_rows(2)))
        width = torch.export.Dim("width", min=2, max=packer.max_tokens)
        module: Any = self.network
        return torch.export.export(module, (grid,), dynamic_shapes=({1: rows, 2: width},), strict=False)

    def scheduler(self, mode: Mode | None, beat: Callable[[], None]) -> Scheduler:
        if isinstance(mode, Aot):  # It holds its own weights.
            del self._task.model
        return Scheduler(self._runner(mode), mode is None, beat)

    def _load(self) -> Task:
        checkpoint = self._setup.checkpoint
        task = SetFit(checkpoint) if checkpoint.head else SequenceClassification(checkpoint)
        task.model.to(self._setup.device.target)
        return task

    def _packer(self, layout: str) -> Packer:
        budget = self._setup.settings.batch_tokens or self._setup.device.batch_tokens
        return Packer(layout, self._task.prepare.bounds.max_tokens, budget)

    def _cast(self, layout: str, precision: str) -> Runner:
        """Casts the model in place, so the probe's float32 references have to be taken first."""
        self._task.model.to(getattr(torch, precision))
        return Runner(self._task, self._setup.device, self._packer(layout), self._task.network(layout == PACKED))

    def _runner(self, mode: Mode | None) -> Runner:
        if mode is None:
            return self.eager
        packer = dataclasses.replace(self.eager.packer, bucketed=self._setup.bucketed)
        return dataclasses.replace(self.eager, packer=packer, forward=mode)

    def _allowed(self) -> probe.Error:
        if self.traits.precision == "float32":
            return probe.EXACT
        vectors, scores = self.traits.rounding
        if vectors <= probe.ROUNDED.vectors and scores <= probe.ROUNDED.scores:
            return probe.ROUNDED
        # The user chose a precision that is further off. A mode may not make it much worse.
        return probe.Error(max(probe.ROUNDED.vectors, 2 * vectors), max(probe.ROUNDED.scores, 2 * scores))

    def _decide(self) -> Traits:
        task, precision = self._task, self._setup.settings.precision
        weights = sum(tensor.numel() * tensor.element_size() for tensor in task.model.parameters())
        warnings = list(task.warnings)
        layout, rounding = self._choose_layout()
        if precision == "auto":
            precision, rounding = self._choose_precision(layout) or ("float32", rounding)
        elif precision != "float32":
            rounding = self._probe.check(self._cast(layout, precision), probe.ANY)
            if rounding.vectors > probe.ROUNDED.vectors or rounding.scores > probe.ROUNDED.scores:
                warnings.append(
                    f"{precision} moves this model's output by {rounding.vectors:.1%} and its scores by "
                    f"{rounding.scores:.2g}, which is more than precision=auto would accept."
                )
        return Traits(
            task=task.name,
            precision=precision,
            layout=layout,
            max_tokens=task.prepare.bounds.max_tokens,
            labels=task.labels,
            warnings=warnings,
            memory=weights,
            slowest_step=self._probe.slowest_step,
            rounding=(rounding.vectors, rounding.scores),
        )

    def _choose_layout(self) -> tuple[str, probe.Error]:
        """The densest layout that gives the stock model's numbers."""
        for layout in LAYOUTS[:-1]:
            # An architecture that cannot take a block mask may say so in any way at all.
            with contextlib.suppress(Exception):
                return layout, self._probe.check(self._cast(layout, "float32"), probe.EXACT)
        return LAYOUTS[-1], self._probe.check(self._cast(LAYOUTS[-1], "float32"), probe.EXACT)

    def _choose_precision(self, layout: str) -> tuple[str, probe.Error] | None:
        verdicts = self._setup.verdicts
        candidates = self._setup.device.lower_precisions() if self._task.smooth else []
        # An earlier choice is checked again but not timed again, so noise cannot change the answers between starts.
        known = verdicts.read().get("precision") if verdicts else None

        def seconds(precision: str) -> list[float]:
            # Only the batch counts: a lone text in eager mode measures Python, at any precision.
            return proof.race(self._probe.loads(self._cast(layout, precision))[1:])[0]

        baseline = seconds("float32") if candidates else []
        for precision in sorted(candidates, key=lambda each: each != known):
            with contextlib.suppress(proof.Rejected, FloatingPointError, RuntimeError):
                rounding = self._probe.check(self._cast(layout, precision), probe.ROUNDED)
                if precision == known or proof.speedup(baseline, seconds(precision)) >= _WORTH_ROUNDING:
                    if verdicts:
                        verdicts.write("precision", precision)
                    return precision, rounding
            self._task.model.to("meta")  # Casting lost bits, so the weights are read again; this frees the old ones.
            self._task = self._load()
        return None
