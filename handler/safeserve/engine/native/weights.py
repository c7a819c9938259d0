"""Reads a checkpoint's weights, and gives them the names that the network uses, whatever the architecture."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.families import FAMILIES, Family, head_of
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.models import arrays

_TABLES = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "types": "embeddings.token_type_embeddings.weight",
}
_DISTANCE_BUCKETS = "encoder.relative_attention_bias.weight"  # MPNet's
_MARGIN = 32  # attention.c reads so far past a text's end


@dataclass
class Weights:
    """All in float32."""

    linears: dict[str, tuple[NDArray[Any], NDArray[Any]]] = field(default_factory=dict)  # [outputs, inputs], and bias
    others: dict[str, NDArray[Any]] = field(default_factory=dict)  # tables, and norms as [2, size]


def read(checkpoint: Checkpoint, layers: int) -> Weights:
    family = FAMILIES[checkpoint.config["model_type"]]
    saved = {_usual_name(name, family): each for name, each in arrays.read(checkpoint.weights.files).items()}
    weights = Weights()

    def linear(name: str, *parts: str) -> None:
        weight, bias = (np.concatenate([saved.pop(f"{part}.{kind}") for part in parts]) for kind in ("weight", "bias"))
        weights.linears[name] = weight, bias

    def norm(name: str, part: str) -> None:
        weights.others[name] = np.stack([saved[f"{part}.weight"], saved[f"{part}.bias"]])

    weights.others |= {name: saved[part] for name, part in _TABLES.items() if part in saved}
    if _DISTANCE_BUCKETS in saved:
        farthest = len(weights.others["positions"]) + _MARGIN
        weights.others["distances"] = saved[_DISTANCE_BUCKETS][distance_buckets(farthest)].T.copy()
    norm("embedding_norm", "embeddings.LayerNorm")
    for layer in range(layers):
        own = f"{family.layers}.{layer}"
        linear(f"{layer}.query_key_value", *(f"{own}.{part}" for part in family.query_key_value))
        linear(f"{layer}.attention_output", f"{own}.{family.attention_output}")
        norm(f"{layer}.attention_norm", f"{own}.{family.attention_norm}")
        linear(f"{layer}.up", f"{own}.{family.up}")
        linear(f"{layer}.down", f"{own}.{family.down}")
        norm(f"{layer}.output_norm", f"{own}.{family.output_norm}")

    task = head_of(checkpoint)
    if task == task_names.CLASSIFICATION:
        linear("head.hidden", family.classifier[0])
        linear("head.output", family.classifier[2])
    elif task == task_names.FILL_MASK:
        hidden, normed, decoder, bias = family.mask_filler
        linear("head.hidden", hidden)
        norm("head.norm", normed)
        saved.setdefault(f"{decoder}.weight", weights.others["words"])  # Tied weights are saved once.
        if f"{decoder}.bias" not in saved:
            saved[f"{decoder}.bias"] = saved[bias]
        linear("head.output", decoder)
    elif task:
        linear("head.output", "qa_outputs" if task == task_names.QUESTION_ANSWERING else "classifier")
    return weights


def _usual_name(name: str, family: Family) -> str:
    """The first BERT checkpoints call a norm's weights gamma and beta."""
    name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
    return name.removeprefix(family.prefix)


def distance_buckets(farthest: int) -> list[int]:
    """MPNet's bucket for a key at each distance from its query, from -farthest to farthest.

    Each direction has 16: one for each distance below 8, and then two for each doubling.
    """

    def bucket(distance: int) -> int:
        return distance if distance < 8 else min(15, 7 + (distance * distance // 64).bit_length())

    return [bucket(abs(distance)) + (16 if distance > 0 else 0) for distance in range(-farthest, farthest + 1)]
