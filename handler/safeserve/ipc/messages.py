"""What the supervisor, the spare and the engines say to each other."""

import functools
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safeserve.cache.prebuilt import Prebuilt
from safeserve.cache.store import key
from safeserve.core.errors import RequestError
from safeserve.core.jobs import Job, Result, Token
from safeserve.core.modes import Need
from safeserve.core.settings import Settings

# To the spare: an engine's number, with its socket and its lifeline attached.
FORK_ORDER = struct.Struct("!Q")


@dataclass(frozen=True)
class Failure:
    cause: str
    remedy: str | None = None
    rules_out: Need | None = None
    lasting: bool = False  # it would happen again on this stack, so it may be cached
    storage: bool = False  # the cache folder is at fault, not the mode
    stale: bool = False  # the artifact is at fault, and should be built again
    outside: bool = False  # someone killed or stopped the process, so its mode is not to blame
    paste: tuple[str, ...] = ()  # the remedy as lines for a shell

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}" if self.remedy else self.cause


@dataclass(frozen=True)
class Budgets:
    max_input_tokens: int
    max_total_tokens: int  # of the decoder: for a causal model, the prompt and the new tokens
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int


@dataclass(frozen=True)
class PrecisionTrial:
    precision: str
    outcome: str  # passed or failed
    error: float | None = None  # the output's largest distance from the stock model's, relative to its size
    score_error: float | None = None
    speedup: float | None = None  # in eager mode
    cause: str | None = None
    cached: bool = False  # it failed at an earlier start


@dataclass(frozen=True)
class Traits:
    """How the model is run."""

    task: str
    precision: str
    layout: str
    max_tokens: int
    labels: list[str] = field(default_factory=list)
    also: list[str] = field(default_factory=list)  # the other tasks that it answers
    dimensions: int = 0  # of an embedding
    trial: Job | None = None  # a request that it can answer
    precisions: list[PrecisionTrial] = field(default_factory=list)
    loaded_as: str = "float32"  # before an integer precision is applied
    kernel: bytes = field(default=b"", repr=False)  # the C in engine/products, built
    budgets: Budgets | None = None  # a generator's
    warnings: list[str] = field(default_factory=list)
    obstacle: Failure | None = None
    memory: int = 0  # bytes
    rounding: tuple[float, float] = (0.0, 0.0)  # how far eager's vectors and scores are from the reference

    @property
    def compiled_as(self) -> str:
        """The precision, with that of the layers which an integer one leaves alone."""
        return self.precision if self.loaded_as in ("float32", self.precision) else f"{self.precision}-{self.loaded_as}"


@dataclass(frozen=True)
class Identity:
    """A model's files, as the first engine found them."""

    sums: dict[Path, str] = field(default_factory=dict)  # SHA-256
    stamps: dict[Path, tuple[int, ...] | None] = field(default_factory=dict)

    @functools.cached_property
    def version(self) -> str:
        """The same for a copy of the folder, wherever that is."""
        return key(sorted((path.name, digest) for path, digest in self.sums.items()))[:12]


@dataclass(frozen=True)
class Findings:
    """What the first engine learned and decided. Every later engine follows it."""

    traits: Traits
    device: str
    threads: int
    stack: dict[str, Any]
    obstacles: list[Failure]
    warnings: list[str]
    cache_folders: list[Path]  # for this model on this stack; each is the fallback for the one before
    room_for_two: bool
    repair: dict[str, str] = field(default_factory=dict)  # variables for the engines that use Triton
    fingerprint: dict[str, str] = field(default_factory=dict)  # what a compiled model depends on
    prebuilt: Prebuilt | None = None  # the archive's own, if that suits this machine
    identity: Identity = field(default_factory=Identity)


@dataclass(frozen=True)
class Model:
    folder: Path
    settings: Settings
    gpu: int = 0
    version: str | None = None  # its archive's


@dataclass(frozen=True)
class Plan:
    mode: str
    findings: Findings | None = None
    cache_folder: Path | None = None
    build: bool = False  # fill the cache and exit, rather than serve
    timed: bool = False  # the mode has yet to prove that it is faster
    remember: bool = True  # for the first engine: what failed at an earlier start is not tried again
    spoiled: dict[str, Failure] = field(default_factory=dict)  # and the precisions whose trial has ended an engine


@dataclass(frozen=True)
class Start:
    model: Model
    plan: Plan


@dataclass(frozen=True)
class Work:
    jobs: dict[int, Job]


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Forked:
    pid: int


@dataclass(frozen=True)
class Exited:
    engine: int
    code: int | None  # negative for a signal; None if the spare that would know is gone


@dataclass(frozen=True)
class Ready:
    findings: Findings
    speedup: float | None = None
    slowest_step: float = 0.0  # seconds, in this engine's own probe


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
class Answers:
    """The end of a step. An engine that is left with nothing to do sends an empty one."""

    outcomes: dict[int, Result | RequestError]
    tokens: dict[int, list[Token]] = field(default_factory=dict)
    speed: float | None = None  # tokens a second, while there is a backlog
