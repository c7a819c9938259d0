"""A checked request and its result, as they pass between the worker and the engine."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Options:
    top_k: int | None = 1  # None: every label
    best_only: bool = True  # one object per text, rather than a list of them
    ranked: bool = True  # best first, or in the model's label order
    function: str | None = None  # softmax, sigmoid or none; None: the model's own
    truncate: bool = True
    max_tokens: int | None = None


class Job(NamedTuple):
    texts: list[str]
    options: list[Options]  # one per text, since each line of JSON Lines may bring its own


class Prediction(NamedTuple):
    scores: list[tuple[str, float]]
    truncated: bool


class Result(NamedTuple):
    predictions: list[Prediction]
    tokens: int
