"""An encoder request's parameters, as transformers' pipelines, the Hub's client and TEI spell them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EncoderOptions,
    EntityOptions,
    FillMaskOptions,
    QuestionOptions,
    RankOptions,
    TokenizeOptions,
    ZeroShotOptions,
)
from safeserve.core.parameters import turns_off
from safeserve.wire.dialects import by_keys
from safeserve.wire.formats.media import replace_lone_surrogates
from safeserve.wire.message import Style
from safeserve.wire.params.checks import TRUNCATION, WITHOUT_EFFECT, choice, flag, number, whole

Reader = Callable[[dict[str, Any], str], Any]
_MOST_WORDS = 10_000
_JOINED_BY_POSITION = (by_keys.OPENAI, by_keys.PAIRS, by_keys.SIMILARITY)


def _text(given: dict[str, Any], name: str) -> str:
    if not isinstance(given[name], str):
        raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be a string.", given[name])
    return replace_lone_surrogates(given[name])


def _words(given: dict[str, Any], name: str) -> tuple[str, ...]:
    words = given[name] if isinstance(given[name], list) else [given[name]]
    if len(words) > _MOST_WORDS or not all(isinstance(word, str) for word in words):
        raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be up to {_MOST_WORDS:,} strings.", given[name])
    return tuple(map(replace_lone_surrogates, words))


def _labels(given: dict[str, Any], name: str) -> tuple[str, ...]:
    labels = given[name]
    if isinstance(labels, str):
        labels = list(filter(None, map(str.strip, labels.split(","))))
    return tuple(dict.fromkeys(_words({name: labels}, name)))  # A label given twice would split its score.


def _template(given: dict[str, Any], name: str) -> str:
    if "{}" not in (template := _text(given, name).replace("{0}", "{}")):
        raise RequestError(Kind.INVALID_PARAMETER, f"{name} must hold {{}}, where the label goes.", template)
    return template


def _overlap(given: dict[str, Any], name: str) -> int | None:
    return whole(given, name, 0)


def _probability(given: dict[str, Any], name: str) -> float:
    return number(given, name, 0, 1)


def _split(given: dict[str, Any], name: str) -> str | None:
    return None if turns_off(given[name]) else choice(given, name, "paragraph", "sentence", "window", "none")


_PROMPTS: dict[str, Reader] = dict.fromkeys(("prompt_name", "prompt", "input_type"), _text)
_PIECES: dict[str, Reader] = {"split": _split, "merge": lambda given, name: choice(given, name, "max", "mean", "none")}
_FIELDS: dict[type, dict[str, Reader]] = {
    ClassifyOptions: {"threshold": _probability, "attributions": flag, **_PIECES, **_PROMPTS},
    RankOptions: {"raw_scores": flag, "max_tokens_per_doc": whole, "max_chunks_per_doc": whole, **_PIECES, **_PROMPTS},
    TokenizeOptions: {"add_special_tokens": flag, **_PROMPTS},
    ZeroShotOptions: {
        **_PIECES,
        "candidate_labels": _labels,
        "hypothesis_template": _template,
        "multi_label": flag,
        "threshold": _probability,
    },
    EmbedOptions: {"normalize": flag, "dimensions": whole, **_PIECES, **_PROMPTS},
    EntityOptions: {
        "aggregation_strategy": lambda given, name: choice(given, name, "none", "simple", "first", "average", "max"),
        "ignore_labels": _words,
        "stride": _overlap,
    },
    QuestionOptions: {
        "top_k": lambda given, name: whole(given, name, 1, 1000),
        "doc_stride": _overlap,
        **dict.fromkeys(("max_answer_len", "max_question_len"), whole),
        **dict.fromkeys(("handle_impossible_answer", "align_to_words"), flag),
    },
    FillMaskOptions: {"top_k": whole, "targets": _words},
}
_OTHERS: dict[type, tuple[str, ...]] = {
    ClassifyOptions: ("top_k", "return_all_scores", "function_to_apply", "raw_scores"),
    RankOptions: ("return_text", "top_k"),
    EmbedOptions: ("encoding_format",),
}
_LIMITS = ("truncate", "truncation", "truncation_direction", "max_length")
_NVIDIAS_CUTS = {"none": False, "start": True, "end": True}
ALIASES = {
    **dict.fromkeys(("top_n", "topk"), "top_k"),
    "normalize_embeddings": "normalize",
    "max_seq_len": "max_length",
    "return_documents": "return_text",
}


def asked_for(default: EncoderOptions, given: dict[str, Any]) -> EncoderOptions:
    if isinstance(default, ClassifyOptions) and "candidate_labels" in given:
        return ZeroShotOptions(truncate=default.truncate)
    return default


def takes(options: EncoderOptions, written: str) -> bool:
    return _our_name(written, options) in _known(options)


def _our_name(written: str, options: EncoderOptions) -> str:
    return written if isinstance(options, ClassifyOptions) else ALIASES.get(written, written)


def _known(options: EncoderOptions) -> tuple[str, ...]:
    limits = () if isinstance(options, TokenizeOptions) else _LIMITS
    return (*_FIELDS[type(options)], *_OTHERS.get(type(options), ()), *limits)


def read_options(given: dict[str, Any], default: EncoderOptions, style: Style) -> tuple[EncoderOptions, Style]:
    default = asked_for(default, given)
    given = _by_our_names(given, default)
    changes = {name: read(given, name) for name, read in _FIELDS[type(default)].items() if given.get(name) is not None}
    changes |= _pieces(changes, default, style)
    changes |= _limits(given) | (_classifying(given) if isinstance(default, ClassifyOptions) else {})
    if isinstance(default, RankOptions):
        style = dataclasses.replace(style, with_prompt=bool(flag(given, "return_text")), most=whole(given, "top_k"))
    elif isinstance(default, EmbedOptions):
        style = dataclasses.replace(style, base64=choice(given, "encoding_format", "float", "base64") == "base64")
        changes["pooled"] = default.pooled or style.base64  # Bytes have no shape.
        if default.sparse and (style.base64 or "dimensions" in changes):
            message = "This model gives sparse embeddings, which have neither dimensions nor base64. Leave that out."
            raise RequestError(Kind.INVALID_PARAMETER, message)
    return dataclasses.replace(default, **changes), style


def _pieces(read: dict[str, Any], default: EncoderOptions, style: Style) -> dict[str, Any]:
    """Cohere's limits say how much of a document is read in windows."""
    split, merge = read.get("split"), read.get("merge")
    if not split and (read.get("max_tokens_per_doc") or read.get("max_chunks_per_doc", 1) > 1):
        split = "window"
    if not split:
        if merge:
            raise RequestError(Kind.INVALID_PARAMETER, "merge needs split: paragraph, sentence or window.")
        return {}
    if merge == "none" and style.dialect in _JOINED_BY_POSITION:
        message = 'This reply has one answer for each text. Send another merge than none, or {"inputs": ...}.'
        raise RequestError(Kind.INVALID_PARAMETER, message)
    if merge == "mean" and read.get("attributions"):
        raise RequestError(Kind.INVALID_PARAMETER, "attributions are for the piece that decides, and a mean has none.")
    return {"split": split, "merge": merge or ("mean" if isinstance(default, EmbedOptions) else "max")}


def _by_our_names(given: dict[str, Any], options: EncoderOptions) -> dict[str, Any]:
    found, known = {}, _known(options)
    for written, value in given.items():
        name = _our_name(written, options)
        if name not in known and name not in WITHOUT_EFFECT and value is not None:
            raise RequestError(
                Kind.INVALID_PARAMETER, f"Unknown parameter. The known are: {', '.join(known)}.", written
            )
        if name not in known:
            continue
        if name in found:
            raise RequestError(Kind.INVALID_PARAMETER, f"{name} is given under two names. Send it once.")
        found[name] = value
    return found


def _limits(given: dict[str, Any]) -> dict[str, Any]:
    cuts = {flag(given, name, TRUNCATION | _NVIDIAS_CUTS) for name in ("truncate", "truncation")} - {None}
    if len(cuts) > 1:
        raise RequestError(Kind.INVALID_PARAMETER, "truncate and truncation disagree. Send one of them.")
    strategy = str(given.get("truncation")).lower()
    nvidias_side = {"start": "left", "end": "right"}.get(str(given.get("truncate")).lower())
    found = {
        "truncate": cuts.pop() if cuts else None,
        "strategy": strategy if strategy.startswith("only_") else None,
        "side": choice(given, "truncation_direction", "left", "right") or nvidias_side,
        "max_tokens": whole(given, "max_length"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _classifying(given: dict[str, Any]) -> dict[str, Any]:
    function = choice(given, "function_to_apply", "softmax", "sigmoid", "none")
    changes: dict[str, Any] = {"function": "none" if flag(given, "raw_scores") else function}
    every = flag(given, "return_all_scores") and "top_k" not in given
    if every or "top_k" in given:
        changes |= {"top_k": whole(given, "top_k"), "best_only": False, "ranked": not every}
    return changes
