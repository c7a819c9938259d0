"""Tells the supervisor that a long step is still getting on."""

import time
from collections.abc import Callable

import torch

Beat = Callable[[], None]

_INTERVAL = 0.25


class Heartbeat:
    """Call it wherever some work is done. Calls that follow each other closely send only one message."""

    def __init__(self, send: Beat) -> None:
        self._send = send
        self._sent_at = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._sent_at > _INTERVAL:
            self._sent_at = now
            self._send()


def between_layers(model: torch.nn.Module, beat: Beat) -> None:
    """For a model that runs eagerly, since one forward pass can outlast hang_timeout."""

    def hook(*_: object) -> None:  # Anything that a hook returns would replace the layer's output.
        beat()

    for stack in model.modules():
        if isinstance(stack, torch.nn.ModuleList):
            for layer in stack:
                layer.register_forward_hook(hook)
