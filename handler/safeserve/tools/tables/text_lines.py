"""A text file's lines."""

from collections.abc import Iterator
from pathlib import Path

from safeserve.core.errors import FatalError
from safeserve.wire.formats.media import MARK

_REMEDY = "Name its encoding with --encoding: Excel's CSV is often cp1252, and its Unicode Text is utf-16."
LONGEST_ROW = 2**24  # characters


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each with its own line break, which may be part of a quoted cell."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
                if len(line) > LONGEST_ROW:
                    raise FatalError(f"Line {number:,} of {path} has more than {LONGEST_ROW:,} characters. Split it.")
                if number == 1 and "\0" in line:  # UTF-16 without its mark can pass for UTF-8.
                    raise FatalError(f"{path} is not text in {encoding}. {_REMEDY}")
                if line := line.removeprefix(MARK).removesuffix("\x1a"):  # DOS ends a file with 0x1A.
                    yield line
    except UnicodeError:
        raise FatalError(f"{path} is not text in {encoding}. {_REMEDY}") from None
    except LookupError:
        raise FatalError(f"--encoding must name an encoding, such as cp1252 or utf-16; got {encoding!r}.") from None
