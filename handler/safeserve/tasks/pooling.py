"""sentence-transformers' modules after the body, for texts that share rows."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.sentence import SentenceModel
from safeserve.checkpoint.weights import find_files
from safeserve.core.errors import FatalError
from safeserve.models import state_dict
from safeserve.tasks.base import Batch

Stage = Callable[[torch.Tensor], torch.Tensor]


def pool(states: torch.Tensor, batch: Batch, modes: list[str]) -> torch.Tensor:
    """The picked states, [picks, hidden], to [texts, hidden * modes]."""
    pooled = [_pool(states, batch, mode) for mode in modes]
    return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)


def _pool(states: torch.Tensor, batch: Batch, mode: str) -> torch.Tensor:
    if mode in ("cls", "lasttoken"):
        return states[batch.counts.cumsum(0) - (batch.counts if mode == "cls" else 1)]
    owners = torch.repeat_interleave(batch.counts, output_size=len(states))
    totals = states.new_zeros(len(batch.counts), states.shape[1])
    if mode == "max":
        return totals.scatter_reduce_(0, owners[:, None].expand_as(states), states, "amax", include_self=False)
    if mode == "weightedmean":
        ranks = (batch.picks - batch.starts[owners] + 1)[:, None].float()
        return totals.index_add(0, owners, states * ranks) / totals[:, :1].index_add(0, owners, ranks)
    counts = batch.counts[:, None]
    return totals.index_add_(0, owners, states) / (counts if mode == "mean" else counts.sqrt())


def load_stages(model: SentenceModel) -> list[Stage]:
    return [functional.normalize if kind == "Normalize" else _dense(folder) for kind, folder in model.stages]


def _dense(folder: Path) -> Stage:
    config = read_config(folder / "config.json")
    name = config.get("activation_function", "torch.nn.Tanh")
    if not name.startswith("torch.") or not hasattr(torch.nn, name.rpartition(".")[2]):
        raise FatalError(f"{folder / 'config.json'} names the activation {name}, which is not one of torch.nn's.")
    activation = getattr(torch.nn, name.rpartition(".")[2])()
    weights = {key: value.float() for key, value in state_dict.read(find_files(folder)).items()}

    def dense(vectors: torch.Tensor) -> torch.Tensor:
        output = activation(functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not config.get("use_residual"):
            return output
        return output + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)

    return dense
