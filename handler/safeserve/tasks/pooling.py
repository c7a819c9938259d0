"""sentence-transformers' modules after the body, for texts that share rows."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

from safeserve.checkpoint.folder import read_config
from safeserve.checkpoint.sentence import SentenceModel
from safeserve.core.errors import StartError
from safeserve.tasks.task import SEGMENTS, Batch

Stage = Callable[[torch.Tensor], torch.Tensor]


def pool(states: torch.Tensor, batch: Batch, modes: list[str]) -> torch.Tensor:
    """[rows, width, hidden] to [texts, hidden * modes], in float32."""
    states = states.flatten(0, 1).float()
    pooled = [_pool(states, batch, mode) for mode in modes]
    return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)


def _pool(states: torch.Tensor, batch: Batch, mode: str) -> torch.Tensor:
    if mode == "cls":
        return states[batch.starts]
    if mode == "lasttoken":
        return states[batch.starts + batch.lengths - 1]
    segments, lengths = batch.grid[SEGMENTS].flatten(), batch.lengths[:, None]
    totals = states.new_zeros(len(lengths) + 1, states.shape[1])  # row 0 collects the padding
    if mode == "max":
        return totals.scatter_reduce_(0, segments[:, None].expand_as(states), states, "amax", include_self=False)[1:]
    if mode == "weightedmean":
        ranks = torch.arange(1, len(states) + 1, device=states.device) - functional.pad(batch.starts, (1, 0))[segments]
        return totals.index_add_(0, segments, states * ranks[:, None])[1:] / (lengths * (lengths + 1) / 2)
    return totals.index_add_(0, segments, states)[1:] / (lengths if mode == "mean" else lengths.sqrt())


def load_stages(model: SentenceModel) -> list[Stage]:
    return [functional.normalize if kind == "Normalize" else _dense(folder) for kind, folder in model.stages]


def _dense(folder: Path) -> Stage:
    config = read_config(folder / "config.json")
    name = config.get("activation_function", "torch.nn.Tanh")
    if not name.startswith("torch.") or not hasattr(torch.nn, name.rpartition(".")[2]):
        raise StartError(f"{folder / 'config.json'} names the activation {name}, which is not one of torch.nn's.")
    activation = getattr(torch.nn, name.rpartition(".")[2])()
    if (folder / "model.safetensors").exists():
        weights = load_file(folder / "model.safetensors")
    else:
        weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    weights = {key: value.float() for key, value in weights.items()}

    def dense(vectors: torch.Tensor) -> torch.Tensor:
        output = activation(functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not config.get("use_residual"):
            return output
        return output + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)

    return dense
