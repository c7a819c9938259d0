"""The ways to run a model, what each needs from the machine, and the record of trying one."""

from dataclasses import dataclass, field
from enum import Enum

EAGER = "eager"
NATIVE = "native"
AOT = "aot"
CUDA_GRAPHS = "cuda-graphs"
INDUCTOR_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite", "inductor")
# What a fast path has matched: transformers' model, or where there is no torch, its family in plain NumPy.
STOCK_PROOF, NUMPY_PROOF = "stock", "numpy"
_LADDERS = {"cpu": (AOT, "default", EAGER), "cuda": ("reduce-overhead", CUDA_GRAPHS, "default", EAGER)}


class Need(Enum):
    """Something that several modes depend on, so that its failure rules them all out."""

    CXX = "cxx"
    PYTHON_HEADERS = "python-headers"
    TRITON = "triton"
    GRAPH_CAPTURE = "graph-capture"
    AOT_API = "aot-api"
    NETWORK = "network"  # the model, as one function of tensors
    NATIVE = "native"  # an architecture, a precision and a device that the mode native implements


class Backend(Enum):
    """The operations that the mode native runs on."""

    KERNELS = "kernels"
    NUMPY = "numpy"
    TORCH = "torch"


class Untrusted(str):
    """A backend's import path that the model's own files name. Importing it would run code of the model's choosing."""


def ladder(device: str, named: tuple[str, ...], served: bool = False) -> list[str]:
    """Only a model in a server can run natively."""
    usual = (NATIVE, *_LADDERS[device]) if served else _LADDERS[device]
    modes = list(dict.fromkeys(named + usual))
    return modes[: modes.index(EAGER) + 1]


def is_backend(mode: str) -> bool:
    """Whether this names someone else's torch.compile backend, of which we know nothing in advance."""
    return mode not in (EAGER, NATIVE, AOT, CUDA_GRAPHS, *INDUCTOR_MODES)


def is_import_path(mode: str) -> bool:
    return ":" in mode or "." in mode


def compiles(mode: str) -> bool:
    return mode not in (EAGER, NATIVE, CUDA_GRAPHS)


def is_bucketed(mode: str, device: str) -> bool:
    """A CUDA graph is captured for one shape, so such a mode's inputs are padded to a fixed set of shapes."""
    return Need.GRAPH_CAPTURE in needs(mode, device)


def needs(mode: str, device: str) -> set[Need]:
    if mode == EAGER:
        return set()
    return {Need.NATIVE if mode == NATIVE else Need.NETWORK} | _from_the_machine(mode, device)


def _from_the_machine(mode: str, device: str) -> set[Need]:
    kernels = {Need.TRITON, Need.PYTHON_HEADERS} if device == "cuda" else {Need.CXX}
    if mode == NATIVE:
        return {Need.GRAPH_CAPTURE} if device == "cuda" else set()
    if mode == AOT:
        return kernels | {Need.CXX, Need.AOT_API}
    if mode in INDUCTOR_MODES:
        captures = device == "cuda" and mode in ("reduce-overhead", "max-autotune")
        return kernels | {Need.PYTHON_HEADERS} | ({Need.GRAPH_CAPTURE} if captures else set())
    return {Need.GRAPH_CAPTURE} if mode in (CUDA_GRAPHS, "cudagraphs") else set()


@dataclass(frozen=True)
class Attempt:
    mode: str
    outcome: str  # passed, failed, skipped or dropped
    speedup: float | None = None
    cause: str | None = None
    remedy: str | None = None
    cached: bool = False  # the artifact, or the failure, came from an earlier start
    repair: str | None = None  # the variable that was set to make it pass


@dataclass
class Report:
    """What `safeserve.compile` did. It stays up to date while the model serves."""

    mode: str = EAGER
    attempts: list[Attempt] = field(default_factory=list)
    compiled_calls: int = 0
    eager_calls: int = 0
