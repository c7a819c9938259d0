"""A model's saved weights as NumPy arrays in float32, each read when it is asked for."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.weights import QUANTISED, plain_name
from safeserve.core import extras

if TYPE_CHECKING:
    from torch import Tensor

# safetensors' own reader for NumPy fails on bfloat16, which NumPy lacks. It is the upper half of a float32.
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}


class SavedArrays(Mapping[str, NDArray[np.float32]]):
    def __init__(self, readers: dict[str, Callable[[], NDArray[np.float32]]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def read(files: list[Path]) -> SavedArrays:
    """It imports torch only for a pickle, for 8-bit floats, and for bitsandbytes' formats."""
    readers: dict[str, Callable[[], NDArray[np.float32]]] = {}
    for path in files:
        if path.suffix != ".safetensors":
            return _through_torch(files)
        start, tensors = _header(path)
        for key, entry in tensors.items():
            if QUANTISED.match(key) or entry["dtype"] not in _TYPES:
                return _through_torch(files)
            if name := plain_name(key):
                readers[name] = functools.partial(_read_tensor, path, start, entry)
    return SavedArrays(readers)


def of_tensors(tensors: Mapping[str, "Tensor"]) -> SavedArrays:
    def copied(tensor: "Tensor") -> NDArray[np.float32]:
        return tensor.float().numpy().copy()

    return SavedArrays({name: functools.partial(copied, tensor) for name, tensor in tensors.items()})


def _through_torch(files: list[Path]) -> SavedArrays:
    kind = "has quantised weights" if files[0].suffix == ".safetensors" else "is a pickle of torch's"
    extras.require("torch", f"{files[0]} {kind}")
    from safeserve.engine.stock import state_dict

    return of_tensors(state_dict.read(files))


def _header(path: Path) -> tuple[int, dict[str, dict[str, Any]]]:
    """Where the data starts, and each tensor's entry."""
    with path.open("rb") as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        tensors.pop("__metadata__", None)
        return file.tell(), tensors


def _read_tensor(path: Path, start: int, entry: dict[str, Any]) -> NDArray[np.float32]:
    first, end = entry["data_offsets"]
    stored = np.fromfile(path, np.uint8, end - first, offset=start + first).view(_TYPES[entry["dtype"]])
    if entry["dtype"] == "BF16":
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False).reshape(entry["shape"])
