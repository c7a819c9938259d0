"""sentence-transformers' Pooling module and those after it, for texts that share a forward pass. Every mode uses it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.modules import Module
from safeserve.checkpoint.sentence import pooling_modes
from safeserve.engine.encoder.batch import Batch
from safeserve.engine.encoder.stages import Stages


def _sum_by_text(states: NDArray[Any], counts: NDArray[Any], shares: NDArray[Any]) -> NDArray[Any]:
    ends = counts.cumsum().tolist()
    return np.stack([shares[start:end] @ states[start:end] for start, end in zip([0, *ends], ends, strict=False)])


class Pooling:
    def __init__(self, modules: list[Module]) -> None:
        self.modes = pooling_modes(modules[0])
        self.includes_prompt: bool = modules[0].config.get("include_prompt", True)
        self.stages = Stages(modules[1:])

    def __call__(
        self,
        states: Any,
        batch: Batch,
        sum_by_text: Callable[[Any, NDArray[Any], NDArray[Any]], NDArray[Any]] = _sum_by_text,
        to_host: Callable[[Any], NDArray[Any]] = np.asarray,
    ) -> NDArray[Any]:
        """The picked states, [picks, hidden], to [texts, size]. With the two functions, they may stay on a GPU."""
        pooled = [
            np.maximum.reduceat(to_host(states), batch.counts.cumsum() - batch.counts)
            if mode == "max"
            else sum_by_text(states, batch.counts, token_shares(mode, batch))
            for mode in self.modes
        ]
        return self.stages(np.concatenate(pooled, axis=1, dtype=np.float32))


def token_shares(mode: str, batch: Batch) -> NDArray[Any]:
    """Every mode but max is a weighted sum of a text's picked tokens. These are the weights."""
    counts, firsts = batch.counts, batch.counts.cumsum() - batch.counts
    if mode in ("cls", "lasttoken"):
        shares = np.zeros(len(batch.picks))
        shares[firsts if mode == "cls" else firsts + counts - 1] = 1
    elif mode == "weightedmean":
        ranks = batch.picks - batch.starts.repeat(counts) + 1
        shares = ranks / np.add.reduceat(ranks, firsts).repeat(counts)
    else:
        shares = (1 / (counts if mode == "mean" else counts**0.5)).repeat(counts)
    return shares.astype(np.float32)
