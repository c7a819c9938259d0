"""A checked request and its result, as they pass between the worker and the engine."""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple


@dataclass(frozen=True)
class Options:
    """How to classify a text."""

    top_k: int | None = 1  # None: every label
    best_only: bool = True  # one object per text, rather than a list of them
    ranked: bool = True  # best first, or in the model's label order
    function: str | None = None  # softmax, sigmoid or none; None: the model's own
    truncate: bool = True
    max_tokens: int | None = None
    count: ClassVar[int] = 1

    def copies(self) -> list["Options"]:
        return [self]


@dataclass(frozen=True)
class Decoding:
    """How to continue a prompt."""

    config: dict[str, Any] = field(default_factory=dict)  # by transformers' names; the checkpoint gives the rest
    count: int = 1
    rank: int = 0  # which of `count` this is
    seed: int | None = None
    stop: tuple[str, ...] = ()
    keep_stop: bool = True  # the text ends after a stop string, rather than before it
    chat: bool = False  # the text is a JSON list of messages
    add_special_tokens: bool = True
    truncate: bool = True
    max_tokens: int | None = None  # of the prompt

    def copies(self) -> list["Decoding"]:
        """One for each completion. The seed is fixed here, so that a replay draws the same numbers."""
        seed = secrets.randbits(53) if self.seed is None else self.seed
        return [dataclasses.replace(self, seed=seed, rank=rank) for rank in range(self.count)]


class Token(NamedTuple):
    row: int  # which of the job's texts it continues
    id: int
    text: str  # whole characters only, so it may be empty
    logprob: float | None
    special: bool


class Job(NamedTuple):
    texts: list[str]
    options: list[Any]  # Options or Decoding, one per text, since each line of JSON Lines may bring its own
    resume: Sequence[Token] = ()  # what an engine that was lost had already generated


class Prediction(NamedTuple):
    scores: list[tuple[str, float]]
    truncated: bool


class Completion(NamedTuple):
    tokens: list[Token]
    finish: str  # length, eos_token or stop_sequence
    prompt_tokens: int
    truncated: bool
    warnings: list[str]
    seed: int | None  # None unless it was sampled

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


class Result(NamedTuple):
    predictions: list[Any]  # a Prediction or a Completion for each text
    tokens: int  # read
    generated: int = 0
