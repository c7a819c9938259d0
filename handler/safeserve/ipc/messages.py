"""What the supervisor, the fork server and the engines say to each other."""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safeserve.cache.prebuilt import Prebuilt
from safeserve.checkpoint.budgets import Budgets
from safeserve.checkpoint.calibration import Calibration
from safeserve.checkpoint.identity import Identity
from safeserve.core.errors import Failure, RequestError
from safeserve.core.jobs import GeneratedToken, Job, Result
from safeserve.core.modes import STOCK_PROOF, Backend
from safeserve.core.prompts import Prompts
from safeserve.core.settings import Settings
from safeserve.core.tolerances import NO_DEVIATION, Deviation

# To the fork server: an engine's number, with its socket and its lifeline attached.
FORK_ORDER = struct.Struct("!Q")
# From a first engine in the mode native, when an eager one has to go first. Nothing is wrong.
NOTHING_STORED = Failure("the stock model's answers are not stored")


@dataclass(frozen=True)
class PrecisionTrial:
    precision: str
    outcome: str  # passed or failed
    error: float | None = None  # the output's largest distance from the stock model's, relative to its size
    score_error: float | None = None
    cause: str | None = None
    cached: bool = False  # it failed at an earlier start

    @property
    def deviation(self) -> Deviation:
        return Deviation(self.error or 0.0, self.score_error or 0.0)


@dataclass(frozen=True)
class ModelInfo:
    """How the model is run."""

    task: str
    precision: str
    layout: str
    max_tokens: int
    layout_reason: str | None = None  # why the layout is not one of those that can be compiled
    attention: str | None = None  # the kernel of the mode native on a GPU
    labels: list[str] = field(default_factory=list)
    scoring: str | None = None  # a classifier's: one of those in core/scoring.py
    temperature: float | None = None
    threshold: float | None = None
    calibration: Calibration | None = None
    prompts: Prompts = field(default_factory=Prompts)
    also: list[str] = field(default_factory=list)  # the other tasks that it answers
    dimensions: int = 0  # of an embedding
    sparse: bool = False  # its embeddings are
    pooling: str = ""  # of its embeddings
    chats: bool = False  # it has a chat template
    trial: Job | None = None  # a request that it can answer
    precisions: list[PrecisionTrial] = field(default_factory=list)
    loaded_as: str = "float32"  # before an integer precision is applied
    budgets: Budgets | None = None  # a generator's
    warnings: list[str] = field(default_factory=list)
    obstacle: Failure | None = None  # why it cannot be compiled
    memory: int = 0  # bytes of weights
    working_memory: int = 0  # bytes for the largest step, and for any KV cache
    rounding: Deviation = NO_DEVIATION  # how far the precision moves the model from the reference
    proof: str = STOCK_PROOF  # what that reference is

    @property
    def compiled_as(self) -> str:
        """The precision, with that of the layers which an integer one leaves alone."""
        return self.precision if self.loaded_as in ("float32", self.precision) else f"{self.precision}-{self.loaded_as}"


@dataclass(frozen=True)
class StartupReport:
    """What the first engine learned and decided. Every later engine follows it."""

    info: ModelInfo
    device: str
    threads: int
    stack: dict[str, Any]
    obstacles: list[Failure]
    warnings: list[str]  # beside the model's own
    cache_folders: list[Path]  # for this model on this stack; each is the fallback for the one before
    room_for_two: bool
    repair: dict[str, str] = field(default_factory=dict)  # variables for the engines that use Triton
    fingerprint: dict[str, str] = field(default_factory=dict)  # what a compiled model depends on
    prebuilt: Prebuilt | None = None  # the archive's own, if that suits this machine
    identity: Identity = field(default_factory=Identity)
    backend: Backend | None = None  # for the mode native, if that can run the model
    without_torch: bool = False  # A native engine made it. The first engine that has torch makes a new one.


@dataclass(frozen=True)
class ModelSpec:
    """Which model to serve, and with what settings."""

    folder: Path
    settings: Settings
    gpu: int = 0
    version: str | None = None  # its archive's


@dataclass(frozen=True)
class Plan:
    """What one engine is to do."""

    mode: str
    startup_report: StartupReport | None = None
    cache_folder: Path | None = None
    build: bool = False  # fill the cache and exit, rather than serve
    timed: bool = False  # the mode has not passed before. If it compiles, it has to prove that it is faster
    remember: bool = True  # for the first engine: what failed at an earlier start is not tried again
    crashed_precisions: dict[str, Failure] = field(default_factory=dict)  # those whose trial has ended an engine
    to_beat: float = 1.0  # the speedup of the mode that serves meanwhile
    needs_torch: bool = True
    info: ModelInfo | None = None  # what an earlier engine in this mode has settled on


@dataclass(frozen=True)
class Start:
    model: ModelSpec
    plan: Plan


@dataclass(frozen=True)
class Work:
    jobs: dict[int, Job]


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class ShareCores:
    share: float  # of its threads


Order = Work | Cancel | ShareCores


@dataclass(frozen=True)
class Forked:
    pid: int


@dataclass(frozen=True)
class Exited:
    engine: int
    code: int | None  # negative for a signal; None if the fork server that would know is gone


@dataclass(frozen=True)
class GpuUsage:
    index: int
    memory: int  # bytes, with an estimate for the process's CUDA context
    graphs: int  # that it has captured


@dataclass(frozen=True)
class Ready:
    startup_report: StartupReport
    speedup: float | None = None
    slowest_step: float = 0.0  # seconds, in this engine's own probe
    batch_tokens: int = 0  # in a step
    info: ModelInfo | None = None  # how this mode runs the model, where that is not as the report says
    gpu: GpuUsage | None = None


@dataclass(frozen=True)
class Built:
    cached: bool


@dataclass(frozen=True)
class Trying:
    precision: str | None  # None: the trial is over


@dataclass(frozen=True)
class Beat:
    """The engine is making progress, and has nothing else to say."""


@dataclass(frozen=True)
class StepResult:
    """The end of a step. An engine that is left with nothing to do sends an empty one."""

    outcomes: dict[int, Result | RequestError]
    tokens: dict[int, list[GeneratedToken]] = field(default_factory=dict)
    speed: float | None = None  # tokens a second, while there is a backlog
    pace: float | None = None  # the same for a generator's batch that has room left. It rises as the batch fills.


EngineMessage = Ready | Built | Trying | Beat | StepResult | Failure | Exited
