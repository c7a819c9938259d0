"""What the plain install leaves out, and the line that adds it."""

import importlib.metadata
import importlib.util
import shlex
import sys

from safeserve.core.errors import FatalError

# As in pyproject.toml. The line names the packages, since safeserve itself may have come from anywhere.
PACKAGES = {
    "adapters": ("peft>=0.10",),
    "aws": ("boto3>=1.35.2",),
    "files": ("matplotlib>=3.6", "openpyxl>=3.1", "pyarrow>=14", "scikit-learn>=1.2", "scipy>=1.9"),
    "json": ("llguidance>=1.9",),
    "mms": ("multi-model-server>=1.1.11",),
    "otel": (
        "opentelemetry-sdk>=1.30",
        "opentelemetry-exporter-otlp>=1.30",
        "opentelemetry-instrumentation-asgi>=0.51b0",
    ),
    "ray": ("ray[serve]>=2.61",),
    "shards": ("accelerate>=0.26",),
    "sklearn": ("scikit-learn>=1.2",),
    "torch": ("torch>=2.1",),
    "torchserve": ("torch>=2.1", "torchserve>=0.12"),
}


class MissingExtra(FatalError):
    pass


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def has_torch() -> bool:
    return is_installed("torch")


def install_line(*packages: str) -> str:
    """For this environment, whether or not it is the active one. Those that uv makes have no pip."""
    if any(importlib.metadata.distributions(name="pip")):  # Looking for its module would break setuptools' import.
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])


def remedy(extra: str) -> str:
    return f"That needs the extra `{extra}`. Run: {install_line(*PACKAGES[extra])}"


def require(extra: str, cause: str, *modules: str) -> None:
    """Raises MissingExtra unless the modules are installed. With none named, the module is the extra's namesake."""
    if not all(map(is_installed, modules or [extra])):
        raise MissingExtra(f"{cause.rstrip('.')}. {remedy(extra)}")
