"""A GPU made of the CPU, with a real one's bad habits.

It stands where `safeserve.engine.device` calls torch.cuda. Faults are ordered by creating a file in FAULTS_DIR:

    sticky    once: the next lookup spoils the device. The error comes late, and then from every call
    glitch    once: the same late error, but the device recovers
    oom       while it exists: a pass of more tokens than the file says runs out of memory
    oom-once  once: the next pass runs out of memory
    poison    while it exists: a pass that holds the token id in the file aborts the process
    spin      once: the next engine spins for ever as it opens the device
    unusable  while it exists: the driver refuses to start
    no-int8   while it exists: a product of 8-bit integers aborts the process
    small     while it exists: there is no memory for a second engine
    crowded   while it exists: a GPU has memory for only so many engines as the file says

A download arrives only at a synchronize, a replay spoils the other graphs' outputs, and freeing pinned memory on a
spoiled device aborts the process. Within `places()`, tensors also know their device.

FAKE_SM names another GPU than a T4. On a real GPU nothing is faked, and sticky and oom-once cause the real thing.
"""

import contextlib
import fcntl
import os
import resource
import threading
import time
import types
from pathlib import Path
from unittest import mock

import backends
import fake_attention
import fake_places
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_map_only

FAULTS = Path(os.environ.get("FAULTS_DIR", "/nonexistent"))
state = types.SimpleNamespace(spoiled=False, pending=False, capturing=False, places=False, last_graph=None, seat=None)
_downloads = []  # that have not arrived, each with its destination


def _take(name):
    try:
        (FAULTS / name).unlink()
    except FileNotFoundError:
        return False
    return True


def _number(name):
    try:
        return int((FAULTS / name).read_text())
    except (FileNotFoundError, ValueError):
        return None


def _report_errors():
    # The same words for both, so that only a test of the device can tell them apart.
    if state.spoiled or state.pending:
        state.pending = False
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`")


def _on_real_lookup(ids):
    if _take("sticky"):
        torch.zeros(1, device=ids.device)[ids.flatten()[:1] + 1]  # a device-side assert
    if _take("oom-once"):
        torch.empty(2**42, dtype=torch.uint8, device=ids.device)


def _with_real_faults(upload):
    """A graph's replay runs no Python, so the fault goes in with its input: a token id that is past every table."""

    def faulty_upload(device, array):
        if _take("sticky"):
            array = array.copy()
            array.flat[0] = 2**30
        uploaded = upload(device, array)
        _on_real_lookup(uploaded)
        return uploaded

    return faulty_upload


def _compiling():
    return getattr(torch.compiler, "is_compiling", bool)()


def _abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _on_lookup(ids):
    state.spoiled |= _take("sticky")
    state.pending |= _take("glitch")
    if (poison := _number("poison")) is not None and bool((ids == poison).any()):
        _abort()
    if _take("oom-once") or ids.numel() > (_number("oom") or ids.numel()):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def inject_faults(_):
    """Faults start in the lookup of words, and surface when a result is read. This part serves any handler."""
    embedding, numpy = torch.nn.functional.embedding, torch.Tensor.numpy

    def faulty_embedding(ids, weight, *args, **kwargs):
        if ids.is_cuda:
            if not torch.cuda.is_current_stream_capturing():
                _on_real_lookup(ids)
        elif len(weight) > 10_000 and not state.capturing and not _compiling():
            _on_lookup(ids)
            time.sleep(0.02)  # the kernel launches that a graph saves
        return embedding(ids, weight, *args, **kwargs)

    def reading(tensor, *args, **kwargs):
        _report_errors()
        return numpy(tensor, *args, **kwargs)

    torch.nn.functional.embedding, torch.Tensor.numpy = faulty_embedding, reading
    if (FAULTS / "no-int8").exists():
        torch._int_mm = lambda *_: _abort()


class Graph(TorchDispatchMode):
    """Records operations with the very tensors they touched. A replay writes into those, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        result = operation(*args, **(kwargs or {}))
        self.steps.append((operation, args, kwargs or {}, result))
        return result

    def spoil(self):
        """Graphs share their memory, so another one's replay writes over all that this one has allocated."""
        for operation, _, _, result in self.steps:
            if not any(each.alias_info for each in operation._schema.returns):
                for each in tree_flatten(result)[0]:
                    if isinstance(each, torch.Tensor) and each.is_floating_point():
                        each.fill_(torch.nan)

    def replay(self):
        with torch._C.DisableTorchFunction():
            self._replay()

    def _replay(self):
        if state.last_graph not in (None, self):
            state.last_graph.spoil()
        state.last_graph = self
        for operation, args, kwargs, result in self.steps:
            if operation is torch.ops.aten.embedding.default and len(args[0]) > 10_000:
                _on_lookup(args[1])
            if not operation.is_view:
                fresh = operation(*args, **kwargs)
                for old, new in zip(tree_flatten(result)[0], tree_flatten(fresh)[0], strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


class _Compiled:
    """A graph records it as one operation, since it cannot see inductor's kernels, and dynamo would stand aside."""

    is_view, _schema = False, types.SimpleNamespace(returns=[])

    def __init__(self, run):
        self._run = run

    def __call__(self, *args, **kwargs):
        if not isinstance(graph := _get_current_dispatch_mode(), Graph):
            return self._run(*args, **kwargs)
        with _disable_current_modes(), mock.patch("torch.cuda.is_current_stream_capturing", lambda: False):
            return graph.__torch_dispatch__(self, None, args, kwargs)


def let_graphs_record_compiled_code(torch_compat):
    if not torch.cuda.is_available():
        wrap = torch_compat.with_constant_floats
        torch_compat.with_constant_floats = lambda compiled: _Compiled(wrap(compiled))


class Pinned(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def copy_(self, source, non_blocking=False):
        if not non_blocking:
            return super().copy_(source)
        _downloads.append((self.detach().fill_(torch.nan), source.clone()))
        return self

    def to(self, *args, **kwargs):
        return self.detach().clone().to(*args, **kwargs)

    def __del__(self):
        if state.spoiled:
            _abort()


def _synchronize():
    _report_errors()
    while _downloads:
        destination, source = _downloads.pop()
        destination.copy_(source)


@contextlib.contextmanager
def places():
    """For engines that start in this process. torch's compiler cannot work under it."""
    with mock.patch.object(state, "places", True), fake_places.Places():
        yield


class Halves(TorchDispatchMode):
    """On a CPU, torch 2.1 lacks most operations in float16. They run in float32, and the result is rounded."""

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        try:
            return operation(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "not implemented for 'Half'" not in str(error):
                raise
        wide = tree_map_only(torch.Tensor, lambda each: each.float() if each.dtype == torch.half else each, args)
        return tree_map_only(torch.Tensor, torch.Tensor.half, operation(*wide, **(kwargs or {})))


@contextlib.contextmanager
def _capture(graph, pool, stream):
    state.capturing = True
    try:
        with mock.patch("torch.cuda.is_current_stream_capturing", lambda: True), graph:
            yield
    finally:
        state.capturing = False


def _is_available():
    if (FAULTS / "unusable").exists():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
    return True


def _take_a_seat(index, seats):
    """The lock is the process's for as long as it lives."""
    for seat in range(seats):
        file = os.open(FAULTS / f"seat-{index}-{seat}", os.O_CREAT)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
    raise torch.cuda.OutOfMemoryError("CUDA error: out of memory")


def _set_device(index):
    if state.seat is None and (seats := _number("crowded")) is not None:
        state.seat = _take_a_seat(index, seats)
    if state.places and threading.current_thread() is not threading.main_thread():
        fake_places.Places().__enter__()
    if FAULTS.is_dir():
        (FAULTS / f"gpu-{index}").write_text(str(os.getpid()))
    if torch.__version__ < "2.2":
        Halves().__enter__()
    spinning = _take("spin")
    while spinning:
        pass


class _Torch:
    """torch as the device module sees it. The rest of the process keeps the real one."""

    stream = types.SimpleNamespace(wait_stream=lambda _: None)
    cuda = types.SimpleNamespace(
        is_available=_is_available,
        set_device=_set_device,
        get_device_capability=lambda _: divmod(int(os.environ.get("FAKE_SM", "75")), 10),
        get_device_name=lambda _: "Fake T4",
        synchronize=_synchronize,
        memory_reserved=lambda: 2**20,
        empty_cache=lambda: None,
        mem_get_info=lambda _: (1e6 if (FAULTS / "small").exists() else 16e9, 16e9),
        Stream=lambda: _Torch.stream,
        current_stream=lambda: _Torch.stream,
        stream=lambda _: contextlib.nullcontext(),
        graph_pool_handle=lambda: (0, 1),
        CUDAGraph=Graph,
        graph=_capture,
    )

    def device(self, *_):
        return fake_places.GPU if state.places else torch.device("cpu")

    def empty(self, *sizes, pin_memory, **options):
        assert pin_memory
        with _disable_current_modes():  # Under one, torch 2.1 cannot make a subclass.
            return torch.empty(*sizes, **options).as_subclass(Pinned)

    def __getattr__(self, name):
        return getattr(torch, name)


def install(device_module):
    if torch.cuda.is_available():
        device_module.Cuda.upload = _with_real_faults(device_module.Cuda.upload)
    else:
        device_module.torch = _Torch()
        fake_attention.register()
        if os.environ.get("TRITON_OVERRIDE_ARCH"):  # On a CPU inductor would not call Triton, and so would not fail.
            from torch._inductor import compile_fx

            compile_fx.compile_fx = lambda graph, examples, **_: backends.invalid_image(graph, examples)
