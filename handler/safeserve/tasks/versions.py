"""Every difference between the torch and transformers versions that we run on."""

import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from safeserve.diagnostics.stack import release

_TRANSFORMERS = release(transformers.__version__)


def weights_in(precision: str) -> dict[str, Any]:
    return {"dtype" if _TRANSFORMERS >= (4, 56) else "torch_dtype": getattr(torch, precision)}


def bare_generation_config(decoder_start: int | None) -> Any:
    """Plain greedy search that never stops by itself. On a GPU, a newer generate() would compile if allowed to."""
    config = transformers.GenerationConfig(decoder_start_token_id=decoder_start, use_cache=True)
    if hasattr(config, "disable_compile"):
        config.disable_compile = True
    return config


def render_chat(tokenizer: Any, messages: list[dict[str, str]], unfinished: bool) -> str:
    ending = "continue_final_message" if unfinished and _TRANSFORMERS >= (4, 45) else "add_generation_prompt"
    return tokenizer.apply_chat_template(messages, tokenize=False, **{ending: True})


def block_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From a boolean [rows, width, width]. Each major version raises on the other's form."""
    if _TRANSFORMERS < (5, 0):
        return allowed.to(dtype)
    # Additive, because eager attention takes a boolean mask without complaint and gets it wrong.
    # Every token may see itself, so -inf is safe, and a finite minimum sends exp down its slow underflow path.
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)[:, None]


def inductor_options(**wanted: Any) -> dict[str, Any]:
    """The wanted options that this torch has. A double underscore stands for a dot."""
    import torch._inductor

    known = set(torch._inductor.list_options())
    return {name: value for key, value in wanted.items() if (name := key.replace("__", ".")) in known}


def begin_graph_step() -> None:
    if hasattr(torch.compiler, "cudagraph_mark_step_begin"):
        torch.compiler.cudagraph_mark_step_begin()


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
