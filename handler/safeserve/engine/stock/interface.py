"""What an engine needs from a stock encoder or generator, so that one ladder serves both."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.settings import Settings
from safeserve.engine.device import Device, Forward
from safeserve.engine.heartbeat import Beat
from safeserve.engine.loop import Scheduler
from safeserve.engine.modes import Eager, Mode
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.kernels import library
from safeserve.engine.stock import kernel_linear, racing
from safeserve.engine.stock.precision import PrecisionChooser
from safeserve.engine.stock.shards import Shards
from safeserve.ipc.messages import ModelInfo


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    device: Device
    settings: Settings
    shards: Shards | None = None
    native_leads: bool = False  # It will choose its own precision, and this model only answers until it serves.


class StockModel(ABC):
    """A model on its device. The first engine calls `decide`, and every later one calls `follow` with the result."""

    info: ModelInfo
    network: Forward  # the part that gets compiled
    state: list[torch.Tensor]  # what the exported network takes after its inputs, and writes to
    _setup: Setup

    @property
    def device(self) -> Device:
        return self._setup.device

    def record(self) -> Answers:
        """For the mode native, before `decide` or `follow`. Raises NotImplementedError."""
        raise NotImplementedError("it does not implement this kind of model")

    @abstractmethod
    def decide(self, chooser: PrecisionChooser) -> ModelInfo:
        """Tries layouts and precisions, and leaves the model in the best that gives the stock model's answers."""

    @abstractmethod
    def follow(self, info: ModelInfo, mode: str) -> None:
        """Takes the stock model's answers for the probe of this mode, and then converts the model."""

    @property
    @abstractmethod
    def slowest_step(self) -> float:
        """The seconds that the probe's longest forward pass has taken."""

    @abstractmethod
    def prove(self, mode: Mode, thorough: bool = False) -> None:
        """Raises Rejected."""

    @abstractmethod
    def timed_calls(self, mode: Mode) -> list[Callable[[], object]]:
        """The work of a lone caller and of several, for comparing the speed of two modes."""

    @abstractmethod
    def export(self) -> Any:
        """The network as a torch.export program."""

    @abstractmethod
    def scheduler(self, mode: Mode, beat: Beat) -> Scheduler:
        """Only the scheduler is used after this."""

    def speedup(self, mode: Mode) -> float:
        """Over eager."""
        return racing.speedup(*racing.race(self.timed_calls(Eager(self.network)), self.timed_calls(mode)))

    def load_kernels(self, precision: str) -> None:
        """If this precision needs them."""
        device = self._setup.device
        if precision == "int16" or (precision == "int8" and device.name == "cpu"):
            if device.name != "cpu" or not (found := library.best_library()):
                raise NotImplementedError(library.why_no_library() if device.name == "cpu" else "it needs a CPU")
            kernel_linear.use(found)
