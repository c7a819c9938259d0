"""The texts that are compared, and the requests that are made of them."""

from typing import NamedTuple

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.jobs import Prediction, Text
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EntityOptions,
    FillMaskOptions,
    Options,
    RankOptions,
    SamplingParams,
)

NEW_TOKENS = 8
_SHORT = "Where is my new card? It has NOT come."
_NON_LATIN = "Меня зовут Алексей, 我住在东京 😀 وأعمل هنا"
_SENTENCE = "On day {} the ferry left Oslo late, and Maria sold more umbrellas than ever."
_LONG_WORDS = 560  # past the length that the probe covers


class Sample(NamedTuple):
    name: str
    text: Text
    options: Options
    ours: Prediction | None = None


def samples(checkpoint: Checkpoint, tasks: list[str], max_tokens: int) -> list[Sample]:
    kind = task_names.kind(checkpoint.task)
    # For these tasks the library truncates a long text in another way, or not at all, so it has to fit.
    has_to_fit = checkpoint.generates or kind in (task_names.TOKEN_CLASSIFICATION, task_names.FILL_MASK)
    words = " ".join(map(_SENTENCE.format, range(_LONG_WORDS))).split()
    long = " ".join(words[: min(_LONG_WORDS, max_tokens // 2) if has_to_fit else _LONG_WORDS])
    texts = {"short": _SHORT, "long": long, "non-Latin": _NON_LATIN}

    def each_text(options: Options) -> list[Sample]:
        return [Sample(f"a {name} text", text, options) for name, text in texts.items()]

    if checkpoint.generates:
        [params] = SamplingParams({"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1}).copies()
        return each_text(params)
    if kind == task_names.TOKEN_CLASSIFICATION:
        return each_text(EntityOptions(ignore_labels=()))
    if kind == task_names.FILL_MASK:
        return [each._replace(text=f"[MASK] {each.text}") for each in each_text(FillMaskOptions())]
    if kind == task_names.EMBEDDING:
        names = checkpoint.sentence.prompts if checkpoint.sentence else {}
        prompted = [Sample(f"the prompt {name}", _SHORT, EmbedOptions(prompt_name=name)) for name in list(names)[:8]]
        return each_text(EmbedOptions()) + prompted
    every_label = ClassifyOptions(top_k=None, ranked=False)
    if checkpoint.head:
        return each_text(every_label) + each_text(ClassifyOptions())
    if checkpoint.sentence:
        options = RankOptions() if task_names.RANKING in tasks else ClassifyOptions(None, False, False, "none")
        return [Sample(f"a {name} pair", ("When does it come?", text), options) for name, text in texts.items()]
    return [*each_text(every_label), Sample("a pair", ("When does it come?", _SHORT), every_label)]
