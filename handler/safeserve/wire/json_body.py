"""JSON and JSON Lines. Both are a run of JSON values, so one reader serves, whichever was declared."""

import json
import re
from collections.abc import Iterator
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Decoding
from safeserve.wire import openai
from safeserve.wire.decoding import read_decoding
from safeserve.wire.media import mend
from safeserve.wire.message import Record
from safeserve.wire.parameters import read_options

_BLANK = re.compile(r"[\s\x1a]*")  # DOS ends a file with 0x1A
_EXAMPLE = 'Send {"inputs": "a text"} or {"inputs": ["a text", "another"]}.'


def values(text: str, most: int) -> Iterator[tuple[int, Any]]:
    """Each value, with the line that it starts on. `most` bounds the objects, each of which costs a call."""
    objects = 0

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal objects
        if (objects := objects + 1) > 3 * most:
            raise RequestError(Kind.TOO_LARGE, f"The body has more objects than {most:,} texts (max_texts) can need.")
        if len(found := dict(pairs)) < len(pairs):
            seen: set[str] = set()
            repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
            raise RequestError(Kind.INVALID_BODY, "A key appears twice in one JSON object. Send it once.", repeated)
        return found

    # Not strict: a tab or a line break typed inside a string can only mean itself.
    decoder = json.JSONDecoder(object_pairs_hook=unique, strict=False)
    end, line, counted = 0, 1, 0
    while (start := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            message = f"The body is not valid JSON: {error.msg.removesuffix(' at')} at {where}."
            raise RequestError(Kind.INVALID_BODY, message) from None
        except RecursionError:
            raise RequestError(Kind.INVALID_BODY, f"The JSON is nested too deeply. {_EXAMPLE}") from None
        except ValueError:
            raise RequestError(Kind.INVALID_BODY, f"The JSON at line {line} holds a number that is too long.") from None
        yield line, value


def to_record(value: Any, line: int | None, default: Record, most: int) -> Record:
    """`default` has the options and style that apply where the value gives none."""
    try:
        generating = isinstance(default.options, Decoding)
        if generating and isinstance(value, dict) and value.keys() & openai.KEYS and "inputs" not in value:
            inputs, given, default = openai.split(value, default)
        else:
            inputs, given = _split(value, generating)
        default = with_parameters(given, default) if given else default
    except RequestError as error:
        raise RequestError(error.kind, f"line {line}: " * (line is not None) + error.message, error.got) from None
    record = Record([], default.options, isinstance(inputs, list), line, default.style)
    if record.is_list and len(inputs) > most:
        raise too_many(most, len(inputs))
    for position, item in enumerate(inputs if record.is_list else [inputs]):
        if isinstance(item, dict) and len(item) == 1:
            item = item.get("text", item.get("inputs", item))
        if not isinstance(item, str):
            wanted = "a string" if record.is_list else "a string or a list of strings"
            pair = " Text pairs are not supported." * (isinstance(item, dict) and "text_pair" in item)
            raise RequestError(Kind.INVALID_INPUT, f"{record.name(position)} must be {wanted}.{pair}", item)
        record.texts.append(mend(item))
    return record


def with_parameters(given: dict[str, Any], default: Record) -> Record:
    if isinstance(default.options, Decoding):
        options, style = read_decoding(given, default.options, default.style)
        return default._replace(options=options, style=style)
    return default._replace(options=read_options(given, default.options))


def too_many(most: int, count: int | None = None) -> RequestError:
    has = f"{count:,} texts" if count else "too many texts"
    return RequestError(Kind.TOO_LARGE, f"The request has {has}; the limit is {most:,} (max_texts). Split it.")


def _split(value: Any, generating: bool) -> tuple[Any, dict[str, Any]]:
    """The inputs, and the parameters, which may stand beside them or in objects of their own."""
    if not isinstance(value, dict):
        return value, {}
    key = "inputs" if "inputs" in value else "text"
    if key not in value:
        found = (next(iter(value)),) if value else ()
        raise RequestError(Kind.INVALID_INPUT, f'The JSON object has no "inputs". {_EXAMPLE}', *found)
    given = {name: each for name, each in value.items() if name != key}
    if key == "text" and generating:  # With Captum on, TorchServe's example wants one beside every text.
        given.pop("target", None)
    for section in ("parameters", "options", *("generate_parameters", "generate_kwargs") * generating):
        if (inner := given.pop(section, None)) is None:
            continue
        if not isinstance(inner, dict):
            raise RequestError(Kind.INVALID_PARAMETER, f"{section} must be a JSON object.", inner)
        if twice := given.keys() & inner.keys():
            raise RequestError(Kind.INVALID_PARAMETER, "A parameter is given twice. Send it once.", min(twice))
        given |= inner
    return value[key], given
