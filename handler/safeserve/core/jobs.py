"""A checked request and its result, as they pass between the worker and the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from safeserve.core import breaks, words
from safeserve.core.options import (
    ClassifyOptions,
    EntityOptions,
    FillMaskOptions,
    Options,
    PromptOptions,
    SamplingParams,
    ZeroShotOptions,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")

PROMPT_WEIGHT = 0.1  # the work of prefilling a token, against that of generating one
_ITEM_BYTES = 8
_END_IDS = ("eos_token_id", "stop_token_ids")


class ChatMessage(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    messages: list[ChatMessage]


Text = str | tuple[str, str]  # one text, or a pair
Input = Text | Chat


class Likelihood(NamedTuple):
    id: int
    text: str  # of this token alone, so a part of a character is U+FFFD
    logprob: float
    special: bool


class GeneratedToken(NamedTuple):
    row: int  # which of the job's texts it continues
    id: int
    text: str  # whole characters only, so it may be empty
    logprob: float | None
    special: bool
    offset: int = 0  # the characters of the completion that come before it
    likelihoods: tuple[Likelihood, ...] = ()  # where they were asked for: its own, and then the likeliest tokens'


class Job(NamedTuple):
    texts: Sequence[Input]
    options: Sequence[Options]  # one for each text, since each line of JSON Lines may bring its own
    resume: Sequence[GeneratedToken] = ()  # what an engine that was lost had already generated
    streamed: bool = False


class Attribution(TypedDict):
    word: str
    start: int
    end: int
    score: float  # how far the label's score falls without the word


class LabelScores(NamedTuple):
    scores: list[tuple[str, float]]
    truncated: bool
    labels: list[Any] | None = None  # all that a multi-label head predicts, or the class of each of a head's outputs
    unsure: bool | None = None  # None without a threshold
    attributions: dict[str, list[Attribution]] | None = None  # by label; only the model's pick has any
    spans: list[breaks.Span] | None = None  # of the piece that gave each score, in a text that was split
    uncalibrated: bool = False  # The model has a calibration, which was fitted under other parameters.
    best: int = 0  # the place of the model's pick among its labels


class Embedding(NamedTuple):
    vector: "NDArray[Any]"  # [size], or [tokens, size] if it is not pooled
    truncated: bool
    tokens: int
    similarity: str = "cosine"  # how the model's embeddings are compared
    indices: "NDArray[Any] | None" = None  # for a sparse one: the places of the values in `vector`


class Pieces(NamedTuple):
    """A text that was split, and not merged."""

    answers: list[LabelScores | Embedding]
    spans: list[breaks.Span]
    truncated: bool


class Entity(TypedDict, total=False):
    """A token has `entity` and `index`, and a group of tokens has `entity_group`."""

    entity: str
    entity_group: str
    score: float
    word: str
    start: int
    end: int
    index: int


class Entities(NamedTuple):
    entities: list[Entity]
    truncated: bool


class TokenLabels(NamedTuple):
    labels: list[tuple[str, str]]  # each token with its label
    truncated: bool


class Span(TypedDict):
    score: float
    start: int
    end: int
    answer: str


class AnswerSpans(NamedTuple):
    spans: list[Span]
    truncated: bool


class Candidate(TypedDict):
    score: float
    token: int
    token_str: str
    sequence: str


class MaskCandidates(NamedTuple):
    masks: list[list[Candidate]]
    truncated: bool


class Token(TypedDict):
    id: int
    text: str
    special: bool
    start: int | None  # in characters; None for a token that was added to the text
    stop: int | None


class TokenPredictions(NamedTuple):
    tokens: list[Token]
    truncated: bool = False


class Completion(NamedTuple):
    tokens: list[GeneratedToken]
    finish: str  # length, eos_token or stop_sequence
    prompt_tokens: int
    truncated: bool
    warnings: list[str]
    seed: int | None  # None unless it was sampled
    cached_tokens: int = 0  # of the prompt, which were found in the KV cache

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


Prediction = (
    LabelScores
    | Embedding
    | Pieces
    | Entities
    | TokenLabels
    | AnswerSpans
    | MaskCandidates
    | TokenPredictions
    | Completion
)


class Result(NamedTuple):
    predictions: Sequence[Prediction]  # one for each text
    input_tokens: int
    generated_tokens: int = 0


def expect(kind: type[T], value: object) -> T:
    """Narrows one of the unions above, where the model's task has already settled which member it is."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, and got {type(value).__name__}")
    return value


def expect_all(kind: type[T], values: Iterable[object]) -> list[T]:
    return [expect(kind, value) for value in values]


def characters(text: Input) -> int:
    if isinstance(text, str):
        return len(text)
    if isinstance(text, Chat):
        return sum(len(message["role"]) + len(message["content"]) for message in text.messages)
    return len(text[0]) + len(text[1])


def passes(text: Input, options: Options) -> int:
    """How many times the model reads this input."""
    if isinstance(options, ClassifyOptions) and options.attributions and isinstance(text, str):
        return 1 + words.count(text)
    return len(options.candidate_labels) if isinstance(options, ZeroShotOptions) else 1


def cost(text: Input, options: Options) -> int:
    """About how many characters the model is given for this input."""
    size = characters(text)
    if isinstance(options, ZeroShotOptions):
        labels = options.candidate_labels
        return len(labels) * (size + len(options.hypothesis_template)) + sum(map(len, labels))
    prompt = options.prompt if isinstance(options, PromptOptions) else None
    return (size + len(prompt or "")) * passes(text, options)


def parameter_cost(options: Options) -> int:
    """About how many bytes of parameters the engine goes through again for each text."""
    if isinstance(options, SamplingParams):
        lists = [*options.config.get("bad_words_ids", ()), *(options.config.get(name, ()) for name in _END_IDS)]
        texts = [*options.stop, *map(str, options.template_variables.values()), *(options.grammar or ())]
        return _ITEM_BYTES * sum(map(len, lists)) + sum(map(len, texts))
    if isinstance(options, EntityOptions):
        return _ITEM_BYTES * len(options.ignore_labels)
    return _ITEM_BYTES * len(options.targets) if isinstance(options, FillMaskOptions) else 0
