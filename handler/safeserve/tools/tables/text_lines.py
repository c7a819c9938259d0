"""A text file's lines, which may be compressed with gzip."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from safeserve.core.errors import FatalError
from safeserve.wire.formats.media import MARK, charset_of

_REMEDY = "Name its encoding with --encoding: Excel's plain CSV is often cp1252."
LONGEST_ROW = 2**24  # characters


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    """A byte-order mark outranks the encoding that is given. Line breaks stay as they are."""
    try:
        with gzip.open(path) if is_compressed(path) else path.open("rb") as file:
            encoding = charset_of(file.read(4), "" if encoding == "utf-8" else encoding)
            file.seek(0)
            yield io.TextIOWrapper(cast(BinaryIO, file), encoding, newline="")
    except UnicodeError:
        raise FatalError(f"{path} is not text in {encoding}. {_REMEDY}") from None
    except LookupError:
        raise FatalError(f"--encoding must name an encoding, such as cp1252 or utf-16; got {encoding!r}.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise FatalError(f"{path} is not a whole gzip file. Fetch it again, or rename it if it is not one.") from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each with its own line break, which may be part of a quoted cell."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise FatalError(f"Line {number:,} of {path} has more than {LONGEST_ROW:,} characters. Split it.")
            if number == 1 and "\0" in line:
                raise UnicodeError
            if line := line.removeprefix(MARK).removesuffix("\x1a"):  # DOS ends a file with 0x1A.
                yield line
