"""What a body gave as its inputs, as texts or as pairs."""

import functools
from collections.abc import Callable
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Chat, Input
from safeserve.core.options import ClassifyOptions, QuestionOptions, RankOptions
from safeserve.wire.dialects import by_keys, profiles
from safeserve.wire.formats.media import replace_lone_surrogates
from safeserve.wire.message import Record

_QUESTION = ("question", "context")


def as_items(inputs: Any, default: Record) -> tuple[list[Any], bool]:
    """Also says whether the caller sent a list."""
    if isinstance(default.options, QuestionOptions) and isinstance(inputs, dict):
        questions, contexts = map(inputs.get, _QUESTION)
        if isinstance(questions, list) and len(inputs) == 2:
            contexts = contexts if isinstance(contexts, list) else [contexts] * len(questions)
            if len(contexts) != len(questions):
                raise RequestError(Kind.INVALID_INPUT, "question and context must be lists of one length.")
            return [dict(zip(_QUESTION, pair, strict=True)) for pair in zip(questions, contexts, strict=True)], True
    if not isinstance(inputs, list):
        return [inputs], False
    if default.style.profile == profiles.TEI and isinstance(default.options, ClassifyOptions):
        if inputs and all(isinstance(each, str) for each in inputs):  # To TEI, that is one text or one pair.
            if len(inputs) > 2:
                raise RequestError(Kind.INVALID_INPUT, 'Under the tei profile, a batch is like [["a"], ["b"], ["c"]].')
            return [inputs if len(inputs) == 2 else inputs[0]], False
        return [each[0] if isinstance(each, list) and len(each) == 1 else each for each in inputs], True
    return inputs, True


def as_texts(record: Record) -> list[Input]:
    # Cached, because a query stands in every pair.
    repair = functools.cache(replace_lone_surrogates) if len(record.texts) > 1 else replace_lone_surrogates
    return [_as_text(item, record, position, repair) for position, item in enumerate(record.texts)]


def _as_text(item: Any, record: Record, position: int, repair: Callable[[str], str]) -> Input:
    options = record.options
    if isinstance(item, Chat):
        return item
    if isinstance(item, dict) and len(item) == 1:
        item = item.get("text", item.get("inputs", item))
    if isinstance(item, str) and not isinstance(options, QuestionOptions | RankOptions):
        return replace_lone_surrogates(item)
    pair, keys = item, _QUESTION if isinstance(options, QuestionOptions) else ("text", "text_pair")
    if isinstance(item, dict) and len(item) == 2:
        pair = list(map(item.get, keys))
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(each, str) for each in pair)
    if is_pair and isinstance(options, ClassifyOptions | QuestionOptions | RankOptions):
        first, second = map(repair, pair)
        return (
            first if not second and isinstance(options, ClassifyOptions) else (first, second)
        )  # as the pipeline reads it

    wanted = "a string" if record.is_list else "a string or a list of strings"
    if isinstance(options, QuestionOptions):
        wanted = 'like {"question": "Who?", "context": "A text."}'
    elif record.style.dialect in (by_keys.RERANK, by_keys.DOCUMENTS):
        item = item[1]
    elif isinstance(options, RankOptions):
        wanted = "a list of two strings"
    elif is_pair:
        wanted += ", since only a classifier takes pairs"
    elif record.style.dialect == by_keys.OPENAI and isinstance(item, int | list):
        wanted += ", not token ids. In LangChain, set check_embedding_ctx_length=False"
    raise RequestError(Kind.INVALID_INPUT, f"{record.name(position)} must be {wanted}.", item)
