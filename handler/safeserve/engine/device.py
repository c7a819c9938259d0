"""The device that an engine owns. Every call to torch.cuda is in this module."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core import machine
from safeserve.core.errors import FatalError
from safeserve.diagnostics import catalogue, driver
from safeserve.diagnostics.stack import release
from safeserve.engine.cpu import Cpu, zero_bytes
from safeserve.engine.native.kernels.library import best_library
from safeserve.ipc.messages import GpuUsage

Forward = Callable[..., torch.Tensor]

_MOST_PINNED = 256  # buffers, before an upload waits for the GPU to be done with them
_PROCESS_BYTES = 800e6  # a second engine's context or compiler, apart from its weights
_BUSY, _BUSY_SECONDS = "busy or unavailable", 10.0


class Device(Cpu):
    """The CPU, with torch."""

    gpu: driver.Gpu | None = None
    target = torch.device("cpu")

    def lower_precisions(self) -> list[str]:
        """Those that the hardware runs natively, best first. Emulated ones are slower than float32."""
        return ["bfloat16"] if {"avx512_bf16", "amx_bf16", "bf16"} & set(machine.cpu_flags()) else []

    @property
    def runs_kernels(self) -> bool:
        """Whether our kernels can run here."""
        return self.name == "cpu" and best_library() is not None

    def check_int8(self) -> None:
        """Raises NotImplementedError for a GPU that lacks it."""

    def has_room_for(self, weights: int, working: int) -> bool:
        """For a second engine, while this one serves."""
        # Compiling holds about three copies: the weights, their frozen form, and the library being written.
        return machine.free_memory() > 3 * weights + working + _PROCESS_BYTES

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(zero_bytes(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array))

    def download(self, tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
        """Begins a copy in float32. Calling the result waits for the device, so its errors surface there."""
        return tensor.to(torch.float32, copy=True).numpy

    def enter_thread(self) -> None:
        """A new thread calls this before it uses the device."""

    def capture(self, forward: Forward, *examples: torch.Tensor) -> Forward:
        raise RuntimeError("graphs can be captured only on a GPU")


class Cuda(Device):
    name = "cuda"
    batch_tokens = 8192
    idle_cache_tokens = math.inf  # The KV cache's memory is taken in any case.

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        self._index, self.target = index, self._locate(index)
        self.gpu = self.describe(index)
        self._sm = self.gpu.sm
        self._exclusive = any(each.exclusive for each in driver.gpus()[index : index + 1])
        self._canary = torch.zeros(1, device=self.target)
        self._pool: Any = None
        self._graphs = 0
        # Freeing pinned memory asks the GPU for an event. On a ruined one that aborts the process, and hides the cause.
        self._pinned: list[torch.Tensor] = []
        self._side = torch.cuda.Stream()  # One for all captures, since cuBLAS keeps a workspace for each stream.
        if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):  # cuDNN builds a plan for each new shape, in the request.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self._test()

    @staticmethod
    def describe(index: int) -> driver.Gpu:
        major, minor = torch.cuda.get_device_capability(index)
        return driver.Gpu(torch.cuda.get_device_name(index), major * 10 + minor)

    @staticmethod
    def _locate(index: int) -> torch.device:
        return torch.device("cuda", index)

    def lower_precisions(self) -> list[str]:
        """The two are equally fast, and float16 has an eighth of the error."""
        return ["float16", "bfloat16"] if self._sm >= 80 else ["float16"] if self._sm >= 70 else []

    def check_int8(self) -> None:
        if self._sm < 75 or (self._sm < 80 and release(torch.version.cuda or "99") < (12, 3)):
            raise NotImplementedError("torch multiplies int8 from sm_80, or on sm_75 with CUDA 12.3 or later")

    def has_room_for(self, weights: int, working: int) -> bool:
        # The weights are converted beside those that were loaded. Neither engine holds its working memory yet.
        needed = 1.5 * weights + 2 * working + _PROCESS_BYTES
        return not self._exclusive and self.free_memory() > needed and machine.free_memory() > weights

    def free_memory(self, every_gpu: bool = False) -> float:
        self.release_memory()
        return sum(
            torch.cuda.mem_get_info(gpu)[0] for gpu in (range(torch.cuda.device_count()) if every_gpu else [None])
        )

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.target)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """It is queued behind the GPU's work."""
        given = super().upload(array)
        return self._pin(given.shape, given.dtype).copy_(given).to(self.target, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
        pinned = self._pin(tensor.shape, torch.float32)
        pinned.copy_(tensor.float(), non_blocking=True)

        def wait() -> NDArray[Any]:
            self._synchronize()
            return pinned.numpy().copy()

        return wait

    def _pin(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        if len(self._pinned) >= _MOST_PINNED:
            self._synchronize()
        self._pinned.append(torch.empty(shape, dtype=dtype, pin_memory=True))
        return self._pinned[-1]

    def _synchronize(self) -> None:
        torch.cuda.synchronize()
        self._pinned.clear()

    def usage(self) -> GpuUsage:
        return GpuUsage(self._index, int(torch.cuda.memory_reserved() + _PROCESS_BYTES), self._graphs)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def enter_thread(self) -> None:
        torch.cuda.set_device(self._index)

    def _test(self) -> None:
        torch.cuda.synchronize()
        self._canary.add_(1).item()

    def usable(self) -> bool:
        """Tests the device, since a message does not say whether an error is sticky. A hang here is a missed beat."""
        for _ in range(2):  # The first try may only collect an error that was left over.
            try:
                self._test()
                return True
            except RuntimeError:
                continue
        return False

    def capture(self, forward: Forward, *examples: torch.Tensor) -> Forward:
        """A CUDA graph of `forward` for this one shape. Its output is overwritten by the next replay of any graph."""
        static_inputs = [example.clone() for example in examples]
        side = self._side
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries set themselves up on first use, which a capture forbids.
            for _ in range(2):
                forward(*static_inputs)
        torch.cuda.current_stream().wait_stream(side)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=side):
            static_output = forward(*static_inputs)
        self._graphs += 1

        def replay(*inputs: torch.Tensor) -> torch.Tensor:
            for static, given in zip(static_inputs, inputs, strict=True):
                static.copy_(given)
            graph.replay()
            return static_output

        return replay


def built_archs() -> tuple[str, ...]:
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return tuple((flags or "").split())


def _when_free(index: int) -> Cuda:
    """In exclusive-process mode, the engine before this one may not have let go yet."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return Cuda(index)
        except RuntimeError as error:
            if _BUSY not in str(error):
                raise
            if time.monotonic() > deadline:
                raise FatalError(
                    "The GPU is in exclusive-process mode, and another process has it. Run one model and one worker on "
                    "it, or share it with: nvidia-smi --compute-mode=DEFAULT"
                ) from None
            time.sleep(0.2)


def open_device(wanted: str, index: int, explain: Callable[[], object]) -> Device:
    """A GPU that is present but unusable fails the start: falling to the CPU would hide a tenfold slowdown."""
    if wanted == "cpu":
        return Device()
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                return _when_free(index)
            reason = str(caught[0].message) if caught else "torch finds no CUDA device"
        except RuntimeError as error:
            if catalogue.is_out_of_memory(error):  # Nothing is wrong with it, and a host may make room.
                raise
            reason = str(error)
        else:
            if wanted == "auto" and not driver.gpus():
                return Device()
    cause = str(explain() or reason.splitlines()[0]).rstrip(".")
    raise FatalError(f"The GPU cannot be used: {cause}. To serve without it, set device to cpu.")
