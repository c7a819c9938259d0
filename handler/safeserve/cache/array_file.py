"""Named arrays and a description of them, in one checksummed file that can be mapped into memory.

the mark, with the format's number
8 bytes: the length of the header; 4 bytes: the CRC-32 of all that follows
the header, as JSON: {"about": ..., "arrays": {name: [dtype, shape, offset]}}
the arrays. Their offsets count from the next multiple of 64 bytes, and are multiples of 64 too.
"""

import json
import math
import mmap
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_MARK = b"safeserve arrays 1\n"
_START = struct.Struct(f"<{len(_MARK)}sQI")
_ALIGNMENT = 64  # a cache line

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ArrayFile:
    about: dict[str, Any]
    arrays: Arrays
    file: BinaryIO | None = None  # while the arrays are mapped from it
    stamp: tuple[int, int] = (0, 0)

    def unchanged(self) -> bool:
        """A write to a mapped file changes the arrays. Replacing or deleting the file does not."""
        return self.file is None or _stamp(self.file) == self.stamp


def write(path: Path, about: dict[str, Any], arrays: Arrays) -> None:
    """Readers see the old file or the new one, never a part."""
    places, offset = {}, 0
    for name, array in arrays.items():
        places[name] = [array.dtype.str, array.shape, offset]
        offset += array.nbytes + -array.nbytes % _ALIGNMENT
    header = json.dumps({"about": about, "arrays": places}).encode()
    parts: list[Any] = [header, bytes(-(_START.size + len(header)) % _ALIGNMENT)]
    for array in arrays.values():
        parts += [np.ascontiguousarray(array), bytes(-array.nbytes % _ALIGNMENT)]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.writelines([_START.pack(_MARK, len(header), checksum), *parts])
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> ArrayFile | None:
    """Into this process's own memory. None for a file that is missing, damaged or of another format."""
    if (found := mapped(path)) is None or found.file is None:
        return None
    with found.file:
        copy = ArrayFile(found.about, {name: array.copy() for name, array in found.arrays.items()})
        return copy if found.unchanged() else None


def mapped(path: Path) -> ArrayFile | None:
    """Every process that maps a file shares its memory, and only the pages that are used count."""
    try:
        file = path.open("rb")
    except OSError:
        return None
    stamp = _stamp(file)
    if (header := _checked_header(file)) is None:
        file.close()
        return None
    described, first = json.loads(header), _START.size + len(header) + -(_START.size + len(header)) % _ALIGNMENT
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays = {
        name: np.frombuffer(memory, dtype, math.prod(shape), first + offset).reshape(shape)
        for name, (dtype, shape, offset) in described["arrays"].items()
    }
    return ArrayFile(described["about"], arrays, file, stamp)


def _checked_header(file: BinaryIO) -> bytes | None:
    mark, length, expected = _START.unpack(file.read(_START.size).ljust(_START.size))
    if mark != _MARK or length > _stamp(file)[0]:
        return None
    header = file.read(length)
    checksum = zlib.crc32(header)
    while block := file.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return header if checksum == expected else None


def _stamp(file: BinaryIO) -> tuple[int, int]:
    found = os.fstat(file.fileno())
    return found.st_size, found.st_mtime_ns
