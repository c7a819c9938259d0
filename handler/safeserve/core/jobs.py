"""A checked request and its result, as they pass between the worker and the engine."""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

Text = str | tuple[str, str]

PROMPT_WEIGHT = 0.1  # the work of reading a token of a prompt, against that of generating one
_ITEM_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What to do with a long text. Every encoder's options have these."""

    truncate: bool = True
    max_tokens: int | None = None
    side: str | None = None  # left or right: the end to cut; None: the tokenizer's
    strategy: str = "longest_first"  # which of a pair to cut
    count: ClassVar[int] = 1

    def copies(self) -> list[Any]:
        return [self]


@dataclass(frozen=True)
class Options(Limits):
    """How to classify a text."""

    top_k: int | None = 1  # None: every label
    best_only: bool = True  # one object per text, rather than a list of them
    ranked: bool = True  # best first, or in the model's label order
    function: str | None = None  # softmax, sigmoid or none; None: the model's own


@dataclass(frozen=True)
class Ranking(Limits):
    raw_scores: bool | None = None  # None: as sentence-transformers' CrossEncoder would give them


@dataclass(frozen=True)
class Entailment(Limits):
    candidate_labels: tuple[str, ...] = ()
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False


@dataclass(frozen=True)
class Embedding(Limits):
    pooled: bool = False  # even where the model has no pooling of its own
    normalize: bool = False
    dimensions: int | None = None
    prompt_name: str | None = None
    prompt: str | None = None


@dataclass(frozen=True)
class Tagging(Limits):
    aggregation_strategy: str = "none"
    ignore_labels: tuple[str, ...] = ("O",)
    stride: int | None = None
    bare: bool = False  # a label for every token of the first window, as TorchServe's example gives


@dataclass(frozen=True)
class Answering(Limits):
    top_k: int = 1
    doc_stride: int | None = None
    max_answer_len: int = 15
    max_question_len: int | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


@dataclass(frozen=True)
class Filling(Limits):
    top_k: int = 5
    targets: tuple[str, ...] = ()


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


def cost(text: Text, options: Limits | Decoding) -> int:
    """About how many characters the model is given for this input."""
    size = len(text) if isinstance(text, str) else len(text[0]) + len(text[1])
    if isinstance(options, Entailment):
        labels = options.candidate_labels
        return len(labels) * (size + len(options.hypothesis_template)) + sum(map(len, labels))
    return size + len(options.prompt or "") if isinstance(options, Embedding) else size


def parameter_cost(options: Limits | Decoding) -> int:
    """About how many bytes of parameters the engine goes through again for each text."""
    if isinstance(options, Decoding):
        lists = [*options.config.get("bad_words_ids", ()), options.config.get("eos_token_id", ())]
        return _ITEM_BYTES * sum(map(len, lists)) + sum(map(len, options.stop))
    if isinstance(options, Tagging):
        return _ITEM_BYTES * len(options.ignore_labels)
    return _ITEM_BYTES * len(options.targets) if isinstance(options, Filling) else 0


class Token(NamedTuple):
    row: int  # which of the job's texts it continues
    id: int
    text: str  # whole characters only, so it may be empty
    logprob: float | None
    special: bool


class Job(NamedTuple):
    texts: Sequence[Any]  # each a Text
    options: list[Any]  # Limits or Decoding, one per text, since each line of JSON Lines may bring its own
    resume: Sequence[Token] = ()  # what an engine that was lost had already generated


class Prediction(NamedTuple):
    scores: list[tuple[str, float]]
    truncated: bool


class Answer(NamedTuple):
    value: Any  # an array, or what JSON can hold
    truncated: bool
    tokens: int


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
    predictions: list[Any]  # a Prediction, an Answer or a Completion for each text
    tokens: int  # read
    generated: int = 0
