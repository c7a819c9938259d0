"""Smooths over the differences between the compilers of the torch versions that we run on."""

import sys
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def inductor_options(**wanted: Any) -> dict[str, Any]:
    """The wanted options that this torch has. A double underscore stands for a dot."""
    import torch._inductor

    known = set(torch._inductor.list_options())
    return {name: value for key, value in wanted.items() if (name := key.replace("__", ".")) in known}


def with_constant_floats(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """From torch 2.7, dynamic shapes turn a model's floats into inputs on the CPU, which no CUDA graph can take."""
    config = torch._dynamo.config
    if not hasattr(config, "specialize_float"):
        return compiled

    def call(*inputs: Any, **keywords: Any) -> Any:
        with config.patch(specialize_float=True):
            return compiled(*inputs, **keywords)

    return call


def mend_transformers_wrappers() -> None:
    """torch 2.6 writes code that uses the name torch into one of transformers 5's modules, which never imports it."""
    if module := sys.modules.get("transformers.utils.output_capturing"):
        vars(module).setdefault("torch", torch)


def build_aot(program: Any, options: dict[str, Any], folder: Path) -> None:
    """Leaves the package unpacked: torch's own loader unpacks it on every load, and needs a compiler to do so."""
    import torch._inductor

    package = folder / "model.pt2"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch._inductor.aoti_compile_and_package(program, package_path=str(package), inductor_configs=options)
    with zipfile.ZipFile(package) as archive:
        for name in archive.namelist():
            if name.endswith((".so", ".cubin", ".json")):
                (folder / Path(name).name).write_bytes(archive.read(name))
    package.unlink()


def load_aot(folder: Path, device: torch.device) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    library = str(next(folder.glob("*.so")))
    runners: Any = torch._C._aoti
    if device.type == "cuda":
        return runners.AOTIModelContainerRunnerCuda(library, 1, str(device), str(folder)).run
    return runners.AOTIModelContainerRunnerCpu(library, 1).run
