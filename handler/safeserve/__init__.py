"""A TorchServe handler for SetFit and Hugging Face text models that compiles under a probe."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from safeserve.core import extras
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.modes import Report

if TYPE_CHECKING:
    from safeserve.hosts.local.model import Model, load

__version__ = "0.2.0"
__all__ = ["FatalError", "Model", "Report", "RequestError", "compile", "load"]


def compile(model: Any, example_inputs: list[Any] | None = None, modes: str | Sequence[str] = ()) -> Report:
    """A guarded torch.compile, in place, for a torch module, a SentenceTransformer or a SetFitModel.

    Each mode first compiles a tiny kernel in a child process, and is then compared and raced with eager in this one.
    The first to pass serves. If none does, or if it fails later, the model runs eagerly, and the report says why.
    In one process nothing survives a sticky CUDA error; `safeserve serve` does.

    `example_inputs` is a list of calls, each a tensor, a tuple of arguments or a dict of keywords; or for a sentence
    model, a list of texts. `modes` are tried before the usual ones, and "eager" ends the list.
    """
    if example_inputs is not None and not isinstance(example_inputs, list):
        example_inputs = [example_inputs]
    named = modes.replace(",", " ").split() if isinstance(modes, str) else modes
    extras.require("torch", "safeserve.compile compiles a torch module")
    # By name, so that importing safeserve never imports torch.
    return importlib.import_module("safeserve.tools.compile.guard").guard(model, example_inputs, named)


def __getattr__(name: str) -> Any:
    """These are imported at their first use, since an engine has no need of them and an archive does not hold them."""
    if name in ("Model", "load"):
        return getattr(importlib.import_module("safeserve.hosts.local.model"), name)
    raise AttributeError(f"module 'safeserve' has no attribute {name!r}")
