"""Smooths over the differences between transformers 4 and 5."""

import copy
from typing import Any

import torch
import transformers

from safeserve.checkpoint import bounds
from safeserve.diagnostics.stack import release

_TRANSFORMERS = release(transformers.__version__)


def dtype_option(precision: str) -> dict[str, Any]:
    return {"dtype" if _TRANSFORMERS >= (4, 56) else "torch_dtype": getattr(torch, precision)}


def tensor_parallel(shards: int) -> dict[str, Any]:
    """For from_pretrained."""
    config: Any = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    return {"distributed_config": config(tp_size=shards)} if hasattr(config, "tp_size") else {"tp_plan": "auto"}


def model_class(auto_class: Any, config: Any, trusted: bool) -> Any:
    """An automatic class cannot be given weights in place of a folder."""
    if issubclass(auto_class, transformers.PreTrainedModel):
        return auto_class
    with torch.device("meta"):
        return type(auto_class.from_config(copy.deepcopy(config), trust_remote_code=trusted))


def keep_sparse_attention(model: torch.nn.Module) -> None:
    """BigBird changes to full attention for good at its first short text. This changes it back for each long one."""

    def choose(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        ids = arguments[0] if arguments else keywords["input_ids"]
        if ids.shape[1] > (bounds.changes_after(vars(module.config)) or 0):
            module.set_attention_type("block_sparse")

    for module in model.modules():
        sparse = getattr(module, "attention_type", None) == "block_sparse"
        if sparse and isinstance(module, transformers.PreTrainedModel):
            module.register_forward_pre_hook(choose, with_kwargs=True)


def keep_position_buckets_on_device(model: torch.nn.Module, longest: int) -> None:
    """Some versions of MPNet work them out on the CPU in every pass, and a CUDA graph cannot hold that copy."""
    for encoder in [each for each in model.modules() if type(each).__name__ == "MPNetEncoder"]:
        stock: Any = type(encoder)
        places = torch.arange(longest)
        buckets = stock.relative_position_bucket(places[None, :] - places[:, None])
        encoder.register_buffer("buckets", buckets.to(next(encoder.parameters()).device), persistent=False)
        encoder.__class__ = type(stock.__name__, (stock,), {"compute_position_bias": _position_bias})


def _position_bias(encoder: Any, states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    rows, width = states.shape[:2]
    bias = encoder.relative_attention_bias(encoder.buckets[:width, :width])
    return bias.permute(2, 0, 1).expand(rows, -1, -1, -1)


def bare_generation_config(decoder_start: int | None) -> Any:
    """Plain greedy search that never stops by itself. On a GPU, a newer generate() would compile if allowed to."""
    config = transformers.GenerationConfig(decoder_start_token_id=decoder_start, use_cache=True)
    if hasattr(config, "disable_compile"):
        config.disable_compile = True
    return config
