"""Reads model_head.pkl, which joblib wrote, without running anything that head_classes.py does not list.

joblib stores an array's bytes in the middle of the pickle. An array of objects and a torch storage are pickles of
their own, which NumPy and torch would read without any restriction, so they go through the same reader here.
"""

import contextlib
import inspect
import io
import math
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import FatalError
from safeserve.engine.tasks.setfit.head_classes import CHAIN_METHODS, IMPORTED, NEVER_IMPORTED

_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2"}
_PARAMETER = ("torch._utils", "_rebuild_parameter")


class NotListed(Exception):
    pass


class Outline(dict[Any, Any]):
    """Stands for an object whose class has not been imported. It has that class's name, and the saved attributes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def outline(path: Path) -> Any:
    """The head as Outlines and arrays, which needs neither scikit-learn nor torch. None if it has to be loaded."""
    with contextlib.suppress(Exception), path.open("rb") as file:  # `load` meets the same error, and reports it.
        return _Reader(file, imports=False).load()
    return None


def load(path: Path, trusted: bool) -> Any:
    """The head itself, on the CPU."""
    try:
        with path.open("rb") as file:
            return _Reader(file, imports=True).load()
    except Exception as error:
        if trusted:
            return _load_anything(path)
        if isinstance(error, NotListed):
            raise FatalError(
                f"{path} {error}, so loading it could run code of the model's choosing. If you trust the model, set "
                "trust_remote_code."
            ) from None
        raise


@contextlib.contextmanager
def in_place_of_joblib(trusted: bool) -> Iterator[None]:
    """Around setfit's own from_pretrained, which gives the head to joblib.load."""
    import setfit.modeling

    stock = setfit.modeling.joblib
    setfit.modeling.joblib = type("joblib", (), {"load": lambda path: load(Path(path), trusted)})
    try:
        yield
    finally:
        setfit.modeling.joblib = stock


def _load_anything(path: Path) -> Any:
    import joblib

    if (torch := sys.modules.get("torch")) is None:
        return joblib.load(path)
    stock = torch.storage._load_from_bytes  # It would put a tensor on the GPU that it was saved from.
    torch.storage._load_from_bytes = lambda saved: torch.load(io.BytesIO(saved), "cpu", weights_only=False)
    try:
        return joblib.load(path)
    finally:
        torch.storage._load_from_bytes = stock


class _Dtype:
    """NumPy's own would take any flags and fields from the file, and could so be made to read bytes as pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, byte_order, _, names, fields, size = state[:6]
        if names:
            formats, offsets = [fields[name][0].dtype for name in names], [fields[name][1] for name in names]
            self.dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
        else:
            self.dtype = self.dtype.newbyteorder(byte_order)


class _StoredArray:
    """joblib's note that an array follows."""

    dtype: _Dtype
    shape: tuple[int, ...]
    order: Any
    numpy_array_alignment_bytes: int | None = None


def _from_bytes(content: bytes, dtype: _Dtype, shape: tuple[int, ...] = (), order: Any = "C") -> NDArray[Any]:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order).copy(order)


def _read_storage(saved: bytes) -> NDArray[Any]:
    """torch's old format: three pickles about the platform, the storage's, its key's, then a count and the numbers."""
    file = io.BytesIO(saved)
    _, _, _, (_, dtype, *_), _ = (_StorageReader(file).load() for _ in range(5))
    return np.frombuffer(saved, dtype, offset=file.tell() + 8)


def _read_tensor(storage: NDArray[Any], offset: int, shape: Any, strides: Any, *_: Any) -> NDArray[Any]:
    numbers = np.asarray(storage, np.float32)
    return np.ndarray(shape, np.float32, numbers, 4 * offset, [4 * each for each in strides]).copy()


def _as_parameter(numbers: NDArray[Any], *_: Any) -> Any:
    import torch

    return torch.nn.Parameter(torch.from_numpy(numbers))


_OURS: dict[tuple[str, str], Callable[..., Any] | None] = {
    ("joblib.numpy_pickle", "NumpyArrayWrapper"): _StoredArray,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,  # Only an argument that is not needed. Called, it would make objects out of bytes.
    ("numpy.ma", "MaskedArray"): None,
    ("numpy.ma.core", "MaskedArray"): None,
    ("numpy.ma.core", "_mareconstruct"): lambda *_: np.ma.empty(0),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy.core.multiarray", "scalar"): lambda dtype, content: _from_bytes(content, dtype)[()],
    ("numpy.core.numeric", "_frombuffer"): _from_bytes,
    ("torch.storage", "_load_from_bytes"): _read_storage,
    ("torch._utils", "_rebuild_tensor_v2"): _read_tensor,
}


class _StorageReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> str:
        if module != "torch" or name not in _STORAGES:
            raise NotListed(f"names {module}.{name} inside a tensor")
        return _STORAGES[name]

    def persistent_load(self, described: Any) -> Any:
        return described


class _Reader(pickle._Unpickler):
    """The unpickler that is written in Python, since only its steps can be replaced."""

    stack: list[Any]

    def __init__(self, file: IO[bytes], imports: bool) -> None:
        if file.read(1) != pickle.PROTO:
            raise NotListed("is compressed, or is not the plain pickle that setfit writes")
        file.seek(-1, io.SEEK_CUR)
        super().__init__(file)
        self._file, self._imports = file, imports

    def find_class(self, module: str, name: str) -> Any:
        if (key := (module.replace("numpy._core.", "numpy.core."), name)) in _OURS:
            return _OURS[key]
        if key == _PARAMETER:
            return _as_parameter if self._imports else lambda numbers, *_: numbers
        if key not in IMPORTED and key not in NEVER_IMPORTED:
            raise NotListed(f"names {module}.{name}, which is not a known part of a head")
        return super().find_class(module, name) if self._imports and key in IMPORTED else type(name, (Outline,), {})

    def load_reduce(self) -> None:
        """Calls what is below the top of the stack."""
        if not _is_named(self.stack[-2]):
            raise NotListed("calls something that is not a class or a function")
        super().load_reduce()  # type: ignore[misc]

    def load_build(self) -> None:
        """Gives the object below the top of the stack its state."""
        target, state = self.stack[-2:]
        if _is_named(target):
            raise NotListed("alters a class or a function")
        if isinstance(target, np.ndarray):
            self.stack[-1] = tuple(each.dtype if isinstance(each, _Dtype) else each for each in state)
        super().load_build()  # type: ignore[misc]
        method = getattr(target, "chain_method_", "predict")
        if not isinstance(method, str) or method not in CHAIN_METHODS:
            raise NotListed("has a chain that calls something else than a prediction")
        if isinstance(target, _StoredArray):
            self.stack[-1] = self._read_array(target)

    def _read_array(self, stored: _StoredArray) -> Any:
        dtype = stored.dtype.dtype
        if dtype.hasobject:
            return _Reader(self._file, self._imports).load()
        if stored.numpy_array_alignment_bytes is not None:
            self._file.read(self._file.read(1)[0])
        content = self._file.read(math.prod(stored.shape) * dtype.itemsize)
        return _from_bytes(content, stored.dtype, stored.shape, stored.order)

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: load_build,
        pickle.REDUCE[0]: load_reduce,
    }
    del dispatch[pickle.OBJ[0]], dispatch[pickle.INST[0]]  # Python 2's other ways to call something


def _is_named(thing: Any) -> bool:
    """Whether it is a class or a function, as opposed to an object that the file has made."""
    return inspect.isclass(thing) or inspect.isroutine(thing)
