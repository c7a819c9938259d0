"""Attention on attention.c, which skips what the mask hides. torch's own goes through every pair of tokens in a row."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from safeserve.engine.stock.on_kernels import library

_SIZE_STEP = 32


def _shape(query: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(query.shape)


def _run(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    out = _shape(query)
    library.call("masked_attention", [query, key, value, mask, out], *query.shape, scale)
    return out


_OPERATION = library.operation(
    "masked_attention", "Tensor query, Tensor key, Tensor value, Tensor mask, float scale", _run, _shape
)


class SkipMasked(TorchFunctionMode):
    """Within this, the kernel takes each call of torch's attention that it can. The mask keeps its whole meaning."""

    taken = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = _attend(*args, **kwargs) if function is functional.scaled_dot_product_attention else None
        self.taken |= found is not None
        return function(*args, **kwargs) if found is None else found


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> torch.Tensor | None:
    if attn_mask is None or dropout_p or is_causal or query.dim() != 4 or not query.shape == key.shape == value.shape:
        return None
    rows, _heads, width, size = query.shape
    tensors = (query, key, value, attn_mask)
    if (
        size % _SIZE_STEP
        or attn_mask.shape != (rows, 1, width, width)
        or any(each.dtype != torch.float32 for each in tensors)
    ):
        return None
    by_token = [each.transpose(1, 2).contiguous() for each in tensors[:3]]  # as the linear layers left them
    return _OPERATION(*by_token, attn_mask.contiguous(), size**-0.5 if scale is None else float(scale)).transpose(1, 2)
