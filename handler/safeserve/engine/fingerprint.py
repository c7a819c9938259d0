"""All that a compiled model depends on. It names the model's folder in the cache, and travels in compiled archives."""

import dataclasses
import functools
import os
import platform
from pathlib import Path

from safeserve import __version__
from safeserve.cache import store
from safeserve.cache.prebuilt import Fingerprint
from safeserve.checkpoint import archive
from safeserve.core import machine
from safeserve.core.files import key
from safeserve.core.settings import Settings
from safeserve.diagnostics.stack import Stack


@functools.cache
def code_digest() -> str:
    """The code can differ between two installs of one version."""
    return key([path.read_text(encoding="utf-8") for path in archive.serving_code() if path.suffix != ".so"])


def take(weights: str, stack: Stack, device: str, threads: int, settings: Settings) -> Fingerprint:
    return {
        "weights": weights,
        "safeserve": f"{__version__}+{code_digest()[:12]}",
        "torch": str(stack.torch),
        "transformers": str(stack.transformers),
        "C library": " ".join(platform.libc_ver()),
        "instruction set": f"{platform.machine()}-{key(machine.instruction_sets())[:12]}",
        "device": f"sm_{stack.sm}" if device == "cuda" else device,
        "threads": str(threads),
        "batch_tokens": str(settings.batch_tokens),
        "max_input_tokens": str(settings.max_input_tokens),
    }


def cache_folders(fingerprint: Fingerprint, stack: Stack, root: Path) -> list[Path]:
    """A usable one, and its fallback. Their key also covers the build tools, since failures are remembered there."""
    tools = dataclasses.asdict(stack) | {"cache_dir": None, "cache_problem": None, "CXX": os.environ.get("CXX")}
    first = next(store.usable_roots(root), None)
    roots = dict.fromkeys([first, store.fallback_root()] if first else [])
    return [each / store.FORMAT / key(fingerprint, tools) for each in roots]
