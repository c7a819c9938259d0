"""Has every shard run each step. Only the first keeps the books of the KV cache, and chooses tokens."""

from dataclasses import dataclass

import torch

from safeserve.engine.decoder.runner import Part, Runner
from safeserve.engine.shards import Shards


@dataclass(frozen=True, kw_only=True)
class _FirstShard(Runner):
    own: Runner
    shards: Shards

    def forward(self, parts: list[Part]) -> torch.Tensor:
        return self.own.forward(self.shards.agree(parts))

    def survives(self, error: Exception) -> bool:
        """Only this error comes after a whole step. After any other, the shards may be at different layers."""
        return isinstance(error, FloatingPointError)


def on_every_shard(runner: Runner, shards: Shards) -> Runner:
    """It returns only in the first shard."""
    with torch.no_grad():
        while shards.rank:
            runner.forward(shards.agree([]))
    return _FirstShard(
        task=runner.task, device=runner.device, kv_cache=runner.kv_cache, mode=runner.mode, own=runner, shards=shards
    )
