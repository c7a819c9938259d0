"""sentence-transformers' Pooling module and those after it, for texts that share a forward pass. Every mode uses it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.modules import Module
from safeserve.checkpoint.sentence import pooling_modes
from safeserve.encoders.batch import Batch
from safeserve.encoders.stages import Stages


def _sum_by_text(states: NDArray[Any], counts: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[Any]:
    weighted = states if weights is None else states * weights[:, None]
    return np.stack([text.sum(axis=0) for text in np.split(weighted, counts.cumsum()[:-1])])


class Pooling:
    def __init__(self, modules: list[Module]) -> None:
        self.modes = pooling_modes(modules[0])
        self.includes_prompt: bool = modules[0].config.get("include_prompt", True)
        self._stages = Stages(modules[1:])

    def __call__(
        self,
        states: Any,
        batch: Batch,
        sum_by_text: Callable[[Any, NDArray[Any], NDArray[Any] | None], NDArray[Any]] = _sum_by_text,
        to_host: Callable[[Any], NDArray[Any]] = np.asarray,
    ) -> NDArray[Any]:
        """The picked states, [picks, hidden], to [texts, size]. With the two functions, they may stay on a GPU."""
        counts, firsts, pooled = batch.counts, batch.counts.cumsum() - batch.counts, []
        for mode in self.modes:
            if mode == "cls":
                pooled.append(to_host(states[firsts]))
            elif mode == "lasttoken":
                pooled.append(to_host(states[firsts + counts - 1]))
            elif mode == "max":
                pooled.append(np.maximum.reduceat(to_host(states), firsts))
            elif mode == "weightedmean":
                ranks = (batch.picks - batch.starts.repeat(counts) + 1).astype(np.float32)
                pooled.append(sum_by_text(states, counts, ranks) / np.add.reduceat(ranks, firsts)[:, None])
            else:
                pooled.append(sum_by_text(states, counts, None) / (counts if mode == "mean" else counts**0.5)[:, None])
        return self._stages(np.concatenate(pooled, axis=1, dtype=np.float32))
