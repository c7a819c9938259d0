"""Watches a model that runs as it is, on an input of a kind that no probe has covered."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from safeserve.core.errors import Kind, RequestError
from safeserve.engine.heartbeat import Beat


class Watch(TorchFunctionMode):
    """Inside it, every operation is a heartbeat, and no index past the end of an embedding reaches the device."""

    def __init__(self, beat: Beat | None) -> None:
        super().__init__()
        self._beat = beat

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.embedding or function is functional.embedding_bag:
            _check(*args[:2])
        if self._beat:
            self._beat()
        return function(*args, **(kwargs or {}))


def _check(indices: torch.Tensor, table: torch.Tensor) -> None:
    if indices.numel() and (int(indices.min()) < 0 or int(indices.max()) >= len(table)):
        message = (
            f"needs row {int(indices.max()):,} of an embedding that has {len(table):,} rows. It is too long for the "
            "model, or holds a token that was added to the tokenizer alone."
        )
        raise RequestError(Kind.INVALID_INPUT, message, index=0)


def between_layers(model: torch.nn.Module, beat: Beat) -> None:
    """For a model that runs eagerly, since one forward pass can outlast hang_timeout."""

    def hook(*_: object) -> None:  # Anything that a hook returns would replace the layer's output.
        beat()

    for stack in model.modules():
        if isinstance(stack, torch.nn.ModuleList):
            for layer in stack:
                layer.register_forward_hook(hook)
