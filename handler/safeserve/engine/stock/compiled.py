"""The modes that compile the stock model."""

import importlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safeserve.core import modes
from safeserve.engine.device import Device, Forward
from safeserve.engine.modes import CudaGraphs, Eager, Mode
from safeserve.engine.stock import torch_compat


class Aot(Mode):
    exported = runs_prefill = True

    def __init__(self, folder: Path, device: Device, state: list[torch.Tensor]) -> None:
        self._run = torch_compat.load_aot(folder, device.target)
        self._state = state

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        self.runs += 1
        return self._run([*inputs, *self._state])[0]

    @staticmethod
    def build(export: Callable[[], Any], folder: Path) -> None:
        use_cache(folder / "scratch")
        with torch.no_grad():
            # With these, an engine can give some of its threads up.
            own = torch_compat.inductor_options(cpp__dynamic_threads=torch.get_num_threads() > 1)
            torch_compat.build_aot(export(), _inductor_options() | own, folder)
        shutil.rmtree(folder / "scratch", ignore_errors=True)


class TorchCompile(Mode):
    """One of inductor's modes, or any other backend. It captures no CUDA graph by itself."""

    def __init__(self, name: str, network: Forward, model_folder: Path) -> None:
        torch_compat.mend_transformers_wrappers()
        self._backend = _find_backend(name, model_folder)
        self._network = network
        self._forward = torch_compat.with_constant_floats(torch.compile(network, backend=self._counted, dynamic=True))

    def _counted(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        source = graph.code
        compiled = self._backend(graph, inputs)
        if compiled is None or (graph is getattr(compiled, "__self__", compiled) and graph.code == source):
            return graph.forward  # handed back untouched, so not counted

        def counted(*args: Any) -> Any:
            self.runs += 1
            return compiled(*args)

        return counted

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self._forward(*inputs, **keywords)

    def seal(self) -> None:
        # Runs what has been compiled, and anything else eagerly.
        self._forward = torch._dynamo.run(self._network)


def compile_or_capture(name: str, network: Forward, model_folder: Path, device: Device) -> Mode:
    """For any mode but eager, native and aot."""
    only_captures = name in (modes.CUDA_GRAPHS, "cudagraphs")
    inner = Eager(network) if only_captures else TorchCompile(name, network, model_folder)
    return CudaGraphs(inner, device) if modes.is_bucketed(name, device.name) else inner


def use_cache(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


def _inductor_options() -> dict[str, Any]:
    # Precompiled headers would be kept outside our cache, unchecked, and take longer to make than they save.
    return torch_compat.inductor_options(
        freezing=True,
        cpp__enable_concat_linear=True,  # query, key and value in one matrix multiplication
        cpp__enable_floating_point_contract_flag="fast",  # fused multiply-adds
        cpp_cache_precompile_headers=False,
        aot_inductor__precompile_headers=False,
    )


def _find_backend(name: str, model_folder: Path) -> Callable[..., Any]:
    if name in modes.INDUCTOR_MODES:
        from torch._inductor import list_mode_options
        from torch._inductor.compile_fx import compile_fx

        # Frozen graphs hold their weights, so torch would not cache them, and the engine would compile again.
        options = _inductor_options() | {"freezing": False}
        options |= list_mode_options("default" if name == "inductor" else name) | {"triton.cudagraphs": False}
        return lambda graph, inputs: compile_fx(graph, inputs, config_patches=options)
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module:
        return torch._dynamo.lookup_backend(name)
    sys.path.append(str(model_folder))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"cannot import the backend {name}: {error}") from None
