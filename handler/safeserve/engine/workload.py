"""What an engine needs from a kind of model, so that one ladder serves them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.cache import Verdicts
from safeserve.core.protocol import Answers, Traits
from safeserve.core.requests import Job
from safeserve.core.settings import Settings
from safeserve.engine.device import Device, Forward
from safeserve.engine.modes import Mode


class Scheduler(Protocol):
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


class Workload(ABC):
    """A loaded model. Wherever a mode is asked for, None stands for eager."""

    traits: Traits
    network: Forward  # the part that gets compiled
    state: list[torch.Tensor]  # what the exported network takes after its inputs, and writes to
    prepack = True  # whether a compiler should lay the weights out for oneDNN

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
