"""sentence-transformers' modules after the first, for texts that share rows."""

import torch
from torch.nn import functional

from safeserve.checkpoint.files import AGAIN
from safeserve.checkpoint.modules import Module
from safeserve.checkpoint.weights import find_files
from safeserve.core.errors import FatalError
from safeserve.encoders.network import Batch
from safeserve.models import state_dict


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


class _Dense(torch.nn.Module):
    """Its attributes have the names of the library's weights."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        config = module.config
        sizes, name = (
            (config["in_features"], config["out_features"]),
            config.get("activation_function", "torch.nn.Tanh"),
        )
        self.linear = torch.nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = getattr(torch.nn, name.rpartition(".")[2])()
        self.residual: torch.nn.Module | None = None
        if config.get("use_residual"):
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        output = self.activation_function(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class _LayerNorm(torch.nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(module.config["dimension"])

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.norm(vectors)


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return functional.normalize(vectors)


def load_stages(modules: list[Module]) -> torch.nn.Sequential:
    """What is done to the pooled vector, on the CPU and in float32. Dropout does nothing outside training."""
    stages = [_Normalize() if each.kind == "Normalize" else _load(each) for each in modules if each.kind != "Dropout"]
    return torch.nn.Sequential(*stages).eval().requires_grad_(False)


def _load(module: Module) -> torch.nn.Module:
    try:
        stage = _Dense(module) if module.kind == "Dense" else _LayerNorm(module)
        stage.load_state_dict(state_dict.read(find_files(module.folder)))
    except (KeyError, AttributeError, TypeError, RuntimeError) as error:
        problem = " ".join(str(error).split())[:200]
        raise FatalError(f"{module.config_path} does not describe the module's weights ({problem}). {AGAIN}") from None
    return stage
