"""Rotary positions, for the families that have them: the table of angles, with the usual ways to stretch it."""

import math
from typing import Any

import numpy as np

from safeserve.families.family import Config, Floats, Implemented

# "dynamic" stretches only a text past max_position_embeddings, and no text gets that far.
_KINDS = ("default", "dynamic", "linear", "llama3", "yarn")
_IMPLEMENTED: Implemented = {"rope_type": _KINDS, "type": _KINDS, "partial_rotary_factor": (1,)}
LAYER_TYPES = FULL, SLIDING = ("full_attention", "sliding_attention")


def unimplemented_key(config: Config) -> str | None:
    stated = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    for part in (stated, *(stated.get(kind) or {} for kind in LAYER_TYPES)):
        for key, values in _IMPLEMENTED.items():
            if part.get(key) not in (None, *values):
                return key
    return None


def parameters(config: Config) -> dict[str, Any]:
    """transformers 4 keeps the base apart from the rest, and calls the rest rope_scaling."""
    rest = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10_000.0), **rest}


def table(config: Config, stated: Config, size: int, positions: int) -> Floats:
    """[positions, size]: the cosines and then the sines. It works in float32, as transformers does."""
    rope = {"original_max_position_embeddings": config["max_position_embeddings"], **stated}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    speeds = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)  # radians a place
    trained_on = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or config["max_position_embeddings"] / trained_on

    # Each speed is divided by the factor, or kept, or something between.
    slowed, gain = np.zeros(size // 2, np.float32), 1.0
    if kind == "linear":
        slowed += 1
    elif kind == "llama3":
        turns = trained_on * speeds / (2 * math.pi)
        slowed = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
    elif kind == "yarn":
        slowed, gain = _slowed_by_yarn(rope, size), rope.get("attention_factor") or _gain_of_yarn(rope, factor)
    speeds = (speeds * (1 - slowed) + speeds / factor * slowed).astype(np.float32)

    angles = np.outer(np.arange(positions, dtype=np.float32), speeds)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(gain)


def _ramp(x: Floats, start: float, end: float) -> Floats:
    return np.clip((x - start) / (end - start or 0.001), 0, 1)


def _slowed_by_yarn(rope: dict[str, Any], size: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        """So many times over the length that the model was trained on."""
        wavelength = rope["original_max_position_embeddings"] / times
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(size // 2, dtype=np.float32), max(first, 0), min(last, size - 1))


def _gain_of_yarn(rope: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
