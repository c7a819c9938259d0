"""Imports make almost no garbage, and looking for it takes a fifth of their time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def quickly() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
