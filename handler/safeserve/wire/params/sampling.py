"""A generation request's parameters, as transformers, TGI and OpenAI spell them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import SamplingParams
from safeserve.wire.formats.media import replace_lone_surrogates
from safeserve.wire.message import Style
from safeserve.wire.params import grammar
from safeserve.wire.params.checks import TRUNCATION, WITHOUT_EFFECT, flag, number, whole

MOST_STOPS, _LONGEST_STOP = 16, 256
_MOST_COPIES = 16
_MOST_IDS = 1024
_MOST_VARIABLES, _LONGEST_VARIABLE = 16, 4096
_LONGEST_KEY = 256
_MOST_ALTERNATIVES = 20


def _ids(given: dict[str, Any], name: str) -> list[int]:
    values = given[name] if isinstance(given[name], list) else [given[name]]
    if not 0 < len(values) <= _MOST_IDS or not all(type(each) is int and each >= 0 for each in values):
        raise RequestError(Kind.INVALID_PARAMETER, f"{name} must hold from 1 to {_MOST_IDS:,} token ids.", given[name])
    return values


def _one_id(given: dict[str, Any], name: str) -> int | None:
    return whole(given, name, 0)


def _language(given: dict[str, Any], name: str) -> str | None:
    if name in given and not (isinstance(given[name], str) and 0 < len(given[name]) <= 32):
        raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be one of the model's language codes.", given[name])
    return given.get(name)


def _cache_key(given: dict[str, Any]) -> str | None:
    """An empty one is what a client sends when it has none, and must not join all such callers."""
    key = given.get("prompt_cache_key", "")
    if not isinstance(key, str) or len(key) > _LONGEST_KEY:
        raise RequestError(
            Kind.INVALID_PARAMETER, f"prompt_cache_key must be a string of up to {_LONGEST_KEY} characters."
        )
    return key or None


def _template_variables(value: Any) -> dict[str, Any]:
    if (
        not isinstance(value, dict)
        or len(value) > _MOST_VARIABLES
        or any(isinstance(each, list | dict) or len(str(each)) > _LONGEST_VARIABLE for each in value.values())
    ):
        message = (
            f"chat_template_kwargs must be an object with up to {_MOST_VARIABLES} values, each of them true, false, a "
            f"number, or a string of up to {_LONGEST_VARIABLE:,} characters."
        )
        raise RequestError(Kind.INVALID_PARAMETER, message, value)
    return {name: replace_lone_surrogates(each) if isinstance(each, str) else each for name, each in value.items()}


def _words(given: dict[str, Any], name: str) -> list[list[int]]:
    words = given[name]
    if not isinstance(words, list) or len(words) > _MOST_IDS or not all(isinstance(word, list) for word in words):
        raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be up to {_MOST_IDS:,} lists of token ids.", words)
    return [_ids({name: word}, name) for word in words]


_CONFIG: dict[str, Callable[[dict[str, Any], str], Any]] = {
    "max_new_tokens": whole,
    "max_length": whole,
    "min_new_tokens": lambda given, name: whole(given, name, 0, 2**30),
    "min_length": lambda given, name: whole(given, name, 0, 2**30),
    "do_sample": flag,
    "temperature": lambda given, name: number(given, name, 0, 1000),
    "top_k": lambda given, name: max(0, whole(given, name, -1) or 0),  # 0 and -1 both turn it off
    "top_p": lambda given, name: max(number(given, name, 0, 1), 1e-9),
    "typical_p": lambda given, name: max(number(given, name, 0, 1), 1e-9),
    "min_p": lambda given, name: number(given, name, 0, 1),
    "repetition_penalty": lambda given, name: number(given, name, 0.001, 1000),
    "frequency_penalty": lambda given, name: number(given, name, -2, 2),
    "presence_penalty": lambda given, name: number(given, name, -2, 2),
    "no_repeat_ngram_size": lambda given, name: whole(given, name, 0, 100),
    "num_beams": lambda given, name: whole(given, name, 1, _MOST_COPIES),
    "length_penalty": lambda given, name: number(given, name, -10, 10),
    "early_stopping": lambda given, name: "never" if given[name] == "never" else flag(given, name),
    "eos_token_id": _ids,
    "stop_token_ids": lambda given, name: [] if given[name] == [] else _ids(given, name),
    "forced_bos_token_id": _one_id,
    "decoder_start_token_id": _one_id,
    "pad_token_id": lambda given, name: _ids(given, name)[0],
    "bad_words_ids": _words,
}
_OTHERS = (
    *("seed", "stop", "num_return_sequences", "truncate", "add_special_tokens"),
    *("chat_template_kwargs", "src_lang", "tgt_lang", "prompt_cache_key", *grammar.NAMES),
    *("return_full_text", "details", "stream", "clean_up_tokenization_spaces"),
    *("logprobs", "top_logprobs", "top_n_tokens"),
)
ALIASES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_sequence", "stop_strings"), "stop"),
    "n": "num_return_sequences",
    "truncation": "truncate",
    "echo": "return_full_text",
}
# These choose how one reply comes, or who shares a cache.
_ONLY_OF_A_REQUEST = (
    *("stream", "details", "num_return_sequences", "prompt_cache_key", "logprobs", "top_logprobs", "top_n_tokens"),
)
# Clients send these with a value that asks for nothing. Any other value asks for something that we do not do.
_IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("watermark", "decoder_input_details", "return_tensors"), (False,)),
    **dict.fromkeys(("return_text", "skip_special_tokens", "best_of"), (True,)),
    **dict.fromkeys(("adapter_id", "logit_bias", "tools", "functions", "suffix"), ({}, [], "")),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}
# OpenAI's and TGI's, for their billing, their records and their speed, or for tools, which are refused.
_HARMLESS = (
    *("metadata", "store", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options", "parallel_tool_calls", "tool_prompt", *WITHOUT_EFFECT),
)


def read_sampling_params(given: dict[str, Any], default: SamplingParams, style: Style) -> tuple[SamplingParams, Style]:
    given = _by_our_names(given)
    config = default.config | {name: read(given, name) for name, read in _CONFIG.items() if name in given}
    if config.get("min_new_tokens", 0) > config.get("max_new_tokens", 2**30):
        raise RequestError(Kind.INVALID_PARAMETER, "min_new_tokens exceeds max_new_tokens.", config["min_new_tokens"])
    changes = {
        "config": config,
        "count": whole(given, "num_return_sequences", 1, _MOST_COPIES),
        "seed": whole(given, "seed", -(2**63), 2**64),
        "stop": _stops(given["stop"]) if "stop" in given else None,
        "add_special_tokens": flag(given, "add_special_tokens"),
        "src_lang": _language(given, "src_lang"),
        "tgt_lang": _language(given, "tgt_lang"),
        "grammar": grammar.read_grammar(given),
        "cache_key": _cache_key(given),
        "alternatives": _alternatives(given, style.dialect),
    }
    if "chat_template_kwargs" in given:
        changes["template_variables"] = _template_variables(given["chat_template_kwargs"])
    if type(given.get("truncate")) in (int, float):  # TGI's is a number of tokens to keep.
        changes |= {"truncate": True, "max_tokens": whole(given, "truncate")}
    else:
        changes["truncate"] = flag(given, "truncate", TRUNCATION)
    presentation = {
        "with_prompt": flag(given, "return_full_text"),
        "details": flag(given, "details"),
        "stream": flag(given, "stream"),
        "tidy": flag(given, "clean_up_tokenization_spaces"),
    }
    params = dataclasses.replace(default, **_set(changes))
    grammar.check_beside_grammar(params)
    style = dataclasses.replace(style, **_set(presentation))
    if params.alternatives is not None and style.dialect == "prompt" and style.with_prompt:
        raise RequestError(Kind.INVALID_PARAMETER, "The prompt's tokens have no logprobs here. Leave echo out.")
    return params, style


def _alternatives(given: dict[str, Any], dialect: str) -> int | None:
    """Each API has its own way to ask for the likeliest tokens, and its reply has a place only for that."""
    own = {"messages": ("logprobs", "top_logprobs"), "prompt": ("logprobs",)}.get(dialect, ("top_n_tokens",))
    for name in ("logprobs", "top_logprobs", "top_n_tokens"):
        if name not in own and given.get(name):
            raise RequestError(Kind.INVALID_PARAMETER, f"{name} is not for this body. Send {' and '.join(own)}.")
    if dialect == "prompt":
        return None if given.get("logprobs") is False else whole(given, "logprobs", 0, _MOST_ALTERNATIVES)
    count = whole(given, own[-1], 0, _MOST_ALTERNATIVES)
    if dialect != "messages":
        return count or None
    if count and not flag(given, "logprobs"):
        raise RequestError(Kind.INVALID_PARAMETER, "top_logprobs needs logprobs to be true.")
    return (count or 0) if flag(given, "logprobs") else None


def check_may_be_defaults(names: Iterable[str]) -> None:
    for name in names:
        if ALIASES.get(name, name) in _ONLY_OF_A_REQUEST:
            raise RequestError(Kind.INVALID_PARAMETER, f"{name} is for each request to give, and cannot be a default.")


def is_known(name: str) -> bool:
    return any(name in names for names in (_CONFIG, _OTHERS, _IDLE, ALIASES))


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _by_our_names(given: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for written, value in given.items():
        name = ALIASES.get(written, written)
        if value is None or name in _HARMLESS:
            continue
        if not is_known(name):
            message = f"Unknown parameter. The known are: {', '.join([*_CONFIG, *_OTHERS])}."
            raise RequestError(Kind.INVALID_PARAMETER, message, written)
        if name in _IDLE and value not in _IDLE[name]:
            raise RequestError(Kind.INVALID_PARAMETER, f"{name} is not supported. Leave it out.", value)
        if found.setdefault(name, value) is not value and found[name] != value:
            raise RequestError(Kind.INVALID_PARAMETER, f"{written} and {name} are one parameter. Send it once.")
    return found


def _stops(value: Any) -> tuple[str, ...]:
    stops = value if isinstance(value, list) else [value]
    if len(stops) > MOST_STOPS or not all(isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP for each in stops):
        message = f"stop must be up to {MOST_STOPS} strings, each of 1 to {_LONGEST_STOP} characters."
        raise RequestError(Kind.INVALID_PARAMETER, message, value)
    return tuple(map(replace_lone_surrogates, stops))
