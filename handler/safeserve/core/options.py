"""A request's parameters once they have been checked, with one class for each task."""

import dataclasses
import secrets
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """How to truncate a long text, or to split it. The options of every encoder task include these."""

    truncate: bool = True
    max_tokens: int | None = None
    side: str | None = None  # left or right: the end to cut; None: the tokenizer's
    strategy: str = "longest_first"  # which of a pair to cut
    split: str | None = None  # paragraph, sentence or window
    merge: str | None = None  # max, mean or none, wherever there is a split
    is_piece: bool = False  # Its answer is for merging, and no caller sees it as it is.
    count: ClassVar[int] = 1

    def copies(self) -> list["Options"]:
        return [self]

    def for_a_piece(self) -> "EncoderOptions":
        return dataclasses.replace(self, split=None, merge=None, truncate=False, is_piece=True)

    @property
    def splits_first(self) -> bool:
        return self.strategy == "only_first"

    def text_to_split(self, text: str | tuple[str, str]) -> str:
        return text if isinstance(text, str) else text[0] if self.splits_first else text[1]


@dataclass(frozen=True, kw_only=True)
class PromptOptions(EncoderOptions):
    """For a model that may have a prompt before each text."""

    prompt_name: str | None = None
    prompt: str | None = None
    input_type: str | None = None


@dataclass(frozen=True)
class ClassifyOptions(PromptOptions):
    top_k: int | None = 1  # None: every label
    best_only: bool = True  # one object per text, rather than a list of them
    ranked: bool = True  # best first, or in the model's label order
    function: str | None = None  # softmax, sigmoid or none; None: the model's own
    threshold: float | None = None  # None: the setting's, or else the calibration's
    attributions: bool = False


@dataclass(frozen=True)
class TokenizeOptions(PromptOptions):
    """Asks any model for a text's tokens, and runs nothing."""

    add_special_tokens: bool = True


@dataclass(frozen=True)
class RankOptions(PromptOptions):
    raw_scores: bool | None = None  # None: as sentence-transformers' CrossEncoder would give them
    max_tokens_per_doc: int | None = None
    max_chunks_per_doc: int | None = None


@dataclass(frozen=True)
class ZeroShotOptions(EncoderOptions):
    candidate_labels: tuple[str, ...] = ()
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False
    threshold: float | None = None


@dataclass(frozen=True)
class EmbedOptions(PromptOptions):
    pooled: bool = False  # even where the model has no pooling of its own
    normalize: bool = False
    dimensions: int | None = None
    sparse: bool = False  # The model says so, and no caller can change it.


@dataclass(frozen=True)
class EntityOptions(EncoderOptions):
    aggregation_strategy: str = "none"
    ignore_labels: tuple[str, ...] = ("O",)
    stride: int | None = None
    bare: bool = False  # a label for every token of the first window, as TorchServe's example gives


@dataclass(frozen=True)
class QuestionOptions(EncoderOptions):
    top_k: int = 1
    doc_stride: int | None = None
    max_answer_len: int = 15
    max_question_len: int | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


@dataclass(frozen=True)
class FillMaskOptions(EncoderOptions):
    top_k: int = 5
    targets: tuple[str, ...] = ()


class Grammar(NamedTuple):
    kind: str  # json or regex
    text: str  # the schema, or the expression
    scope: str = ""  # who may find it compiled already


@dataclass(frozen=True)
class SamplingParams:
    config: dict[str, Any] = field(default_factory=dict)  # by transformers' names; the checkpoint gives the rest
    rules_of: str = "transformers"  # or tgi or openai: whose defaults apply to sampling
    alternatives: int | None = None  # how many of the likeliest tokens to report at each place; None: no report
    count: int = 1  # completions for each prompt
    rank: int = 0  # which of `count` this is
    seed: int | None = None
    stop: tuple[str, ...] = ()
    keep_stop: bool = True  # the text ends after a stop string, rather than before it
    add_special_tokens: bool = True
    truncate: bool = True
    max_tokens: int | None = None  # of the prompt
    template_variables: dict[str, Any] = field(default_factory=dict)  # for a chat's template
    src_lang: str | None = None
    tgt_lang: str | None = None
    grammar: Grammar | None = None
    cache_key: str | None = None  # the caller's prompt_cache_key
    nonce: str = ""  # the same for the completions of one prompt, and for no others

    def copies(self) -> list["Options"]:
        """One for each completion. The seed is fixed here, so that a replay draws the same numbers."""
        seed = secrets.randbits(53) if self.seed is None else self.seed
        nonce = secrets.token_hex(12)
        return [dataclasses.replace(self, seed=seed, rank=rank, nonce=nonce) for rank in range(self.count)]


Options = EncoderOptions | SamplingParams
