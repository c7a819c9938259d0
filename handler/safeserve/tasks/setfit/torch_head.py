"""SetFit's differentiable head, which is a torch module."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray


class SetFitHead(torch.nn.Module):
    """Receives the pickled state of setfit's torch head. Importing setfit itself takes seconds and datasets."""

    linear: torch.nn.Linear
    temperature: float
    multitarget: bool

    def predict_proba(self, embeddings: torch.Tensor) -> torch.Tensor:
        logits = self.linear(embeddings) / divisor(self)
        return logits.sigmoid() if self.multitarget else logits.softmax(dim=-1)


def divisor(head: Any) -> float:
    return head.temperature + getattr(head, "eps", 1e-5)


def probabilities(head: Any) -> Callable[[NDArray[Any]], NDArray[Any]]:
    module = head.float().eval().requires_grad_(False)
    return lambda vectors: module.predict_proba(torch.from_numpy(vectors)).numpy()
