"""The ways to run a network that need no compiler. stock/compiled.py has the others."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from safeserve.core.errors import Failure
from safeserve.engine.probing import Rejected

if TYPE_CHECKING:
    from safeserve.engine.device import Device

T = TypeVar("T")
Network = Callable[..., Any]  # of tensors, or for native on a CPU, of NumPy arrays


class Mode(ABC):
    """One way to run the network. The attributes say what it can do, so that no caller has to ask which one it is."""

    compiled = True  # it is a fast path, so any error in it ends the engine
    bucketed = False  # it takes only a fixed set of shapes
    exported = False  # it was built from `StockModel.export`, so it has its own copy of the weights
    runs_prefill = False  # it takes a generator's prefill steps as well as its decode steps
    runs = 0  # the calls that reached compiled code, so that the probe can tell that they did

    @abstractmethod
    def __call__(self, *inputs: Any) -> Any: ...

    def seal(self) -> None:  # noqa: B027
        """Called after the probe. From here on, nothing is compiled or captured."""

    def run_compiled(self, where: str, work: Callable[[], T]) -> T:
        """Does the work and, in a fast mode, proves that its compiled code ran."""
        runs_before = self.runs
        result = work()
        if self.compiled and self.runs == runs_before:
            remedy = "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or name a backend that compiles."
            raise Rejected(Failure(f"compiling did nothing: no compiled code ran for {where}", remedy))
        return result


class Eager(Mode):
    compiled = False

    def __init__(self, network: Network) -> None:
        self._network = network

    def __call__(self, *inputs: Any) -> Any:
        return self._network(*inputs)


class Native(Eager):
    """A family's forward pass is run as it is, but it is a fast path."""

    compiled = True

    def __call__(self, *inputs: Any) -> Any:
        self.runs += 1
        return self._network(*inputs)


class CudaGraphs(Mode):
    """One graph of another mode for each shape bucket. Only a replay counts as a run, so no graph is skipped unseen."""

    bucketed = True

    def __init__(self, inner: Mode, device: "Device") -> None:
        self._inner = inner
        self._device = device
        self._graphs: dict[tuple[tuple[int, ...], ...], Network] = {}
        self._sealed = False

    def __call__(self, *inputs: Any) -> Any:
        shapes = tuple(each.shape for each in inputs)
        if shapes not in self._graphs:
            if self._sealed:
                return self._inner(*inputs)
            capture = functools.partial(self._device.capture, self._inner, *inputs)
            self._graphs[shapes] = self._inner.run_compiled("a CUDA graph", capture)
        self.runs += 1
        return self._graphs[shapes](*inputs)

    def seal(self) -> None:
        self._sealed = True
        self._inner.seal()
