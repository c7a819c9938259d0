"""What an engine needs from a kind of model, so that one ladder serves them all."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from safeserve.cache.prebuilt import Prebuilt
from safeserve.cache.store import Verdicts
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.jobs import Job
from safeserve.core.settings import Settings
from safeserve.engine.device import Device, Forward
from safeserve.engine.kernels import library, quantize
from safeserve.engine.modes import Mode
from safeserve.ipc.messages import Answers, Failure, Traits


class Scheduler(Protocol):
    full_step_tokens: float | None  # what the last step did, if it had to leave other work waiting

    @property
    def idle(self) -> bool: ...
    def add(self, jobs: dict[int, Job]) -> None: ...
    def cancel(self, number: int) -> None: ...
    def step(self) -> Answers:
        """Does a bounded amount of work. An exception ends the engine."""


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    device: Device
    settings: Settings
    traits: Traits | None = None  # None: this is the first engine, which decides them
    verdicts: Verdicts | None = None
    trying: bool = False  # a fast mode is to be proven
    bucketed: bool = False  # and it takes only a fixed set of shapes
    remember: bool = True  # a precision that failed at an earlier start is not tried again
    spoiled: dict[str, Failure] = field(default_factory=dict)  # precisions whose trial ended an engine
    announce: Callable[[str | None], None] = lambda _: None  # which precision is on trial
    prebuilt: Prebuilt | None = None  # the archive's compiled model, whose precision and kernel are taken over


class Workload(ABC):
    """A loaded model. Wherever a mode is asked for, None stands for eager."""

    traits: Traits
    network: Forward  # the part that gets compiled
    state: list[torch.Tensor]  # what the exported network takes after its inputs, and writes to
    _setup: Setup

    @property
    @abstractmethod
    def slowest_step(self) -> float:
        """The seconds that the probe's longest forward pass has taken."""

    @abstractmethod
    def prove(self, mode: Mode | None, thorough: bool = False) -> None:
        """Raises Rejected."""

    @abstractmethod
    def loads(self, mode: Mode | None) -> list[Callable[[], object]]:
        """Work for a lone caller and for several, to be timed."""

    @abstractmethod
    def export(self) -> Any: ...

    @abstractmethod
    def scheduler(self, mode: Mode | None, beat: Callable[[], None]) -> Scheduler:
        """The workload is not used after this."""

    def load_kernel(self) -> None:
        """The first engine builds it, and hands it to the others."""
        if not self._setup.device.runs_kernel:
            raise NotImplementedError("it needs a CPU with AVX2")
        library.load(self._kernel())

    def _kernel(self) -> bytes:
        given = self._setup.traits or self._setup.prebuilt
        return (given and given.kernel) or library.built(self._setup.verdicts)

    def kernel_for(self, precision: str, suits: bool) -> bytes:
        """What later engines will need."""
        if precision == "int16" or (precision in ("float32", "int8") and suits):
            with contextlib.suppress(OSError):  # The ladder says what is wrong with the compiler.
                return self._kernel()
        return b""

    def lay_in_panels(self, network: torch.nn.Module) -> None:
        """Before an export. With few rows, MKL spends half its time on laying the weights out again."""
        if self.traits.kernel:
            self.load_kernel()
            quantize.lay_in_panels(network, self.traits.precision)
