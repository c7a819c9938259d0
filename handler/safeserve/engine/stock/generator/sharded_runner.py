"""Has every shard run each step. Only the first keeps the books of the KV cache, and chooses tokens."""

from dataclasses import dataclass

import torch

from safeserve.engine.generator.on_torch import TensorRunner
from safeserve.engine.generator.runner import Part
from safeserve.engine.stock.shards import Shards


@dataclass(frozen=True, kw_only=True)
class _FirstShard(TensorRunner):
    own: TensorRunner
    shards: Shards

    def forward(self, parts: list[Part]) -> torch.Tensor:
        return self.own.forward(self.shards.agree(parts))

    def survives(self, error: Exception) -> bool:
        """Only this error comes after a whole step. After any other, the shards may be at different layers."""
        return isinstance(error, FloatingPointError)


def on_every_shard(runner: TensorRunner, shards: Shards) -> TensorRunner:
    """It returns only in the first shard."""
    with torch.no_grad():
        while shards.rank:
            runner.forward(shards.agree([]))
    return _FirstShard(
        task=runner.task,
        device=runner.device,
        kv_cache=runner.kv_cache,
        mode=runner.mode,
        window=runner.window,
        own=runner,
        shards=shards,
    )
