"""Whether a model's layers can be split into so many shards."""

from typing import Any

from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings

_SPLIT = {
    "num_attention_heads": "attention heads",
    "num_key_value_heads": "key heads",
    "intermediate_size": "MLP units",
}


def check(config: dict[str, Any], settings: Settings) -> None:
    count = settings.num_shard
    if settings.model_parallel or settings.precision in ("int8", "int16"):
        raise FatalError("num_shard cannot be combined with model_parallel, int8 or int16.")
    sizes = {noun: config[key] for key, noun in _SPLIT.items() if isinstance(config.get(key), int)}
    if any(size % count for size in sizes.values()):
        fitting = [str(each) for each in range(2, 65) if not any(size % each for size in sizes.values())]
        has = ", ".join(f"{size:,} {noun}" for noun, size in sizes.items())
        remedy = f"Set num_shard to {' or '.join(fitting)}." if fitting else "Leave num_shard out."
        raise FatalError(f"The model has {has}, and each of these must be a multiple of its {count} shards. {remedy}")
