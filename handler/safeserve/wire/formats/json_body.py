"""JSON and JSON Lines. Both are a run of JSON values, so one reader serves, whichever was declared."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import Options, SamplingParams, ZeroShotOptions
from safeserve.core.parameters import overridden
from safeserve.wire.dialects import by_keys, openai
from safeserve.wire.dialects.profiles import TORCHSERVE
from safeserve.wire.formats import ids
from safeserve.wire.formats.inputs import as_items, as_texts
from safeserve.wire.message import Record, SkippedLines
from safeserve.wire.params import encoder, sampling
from safeserve.wire.params.defaults import beneath

_BLANK = re.compile(r"[\s\x1a\ufeff]*")  # DOS ends a file with 0x1A, and joined files keep their marks.
_PYTHON_DICT = re.compile(r"\{'\w+': ")
_SECTIONS = ("parameters", "options")
_GENERATION_SECTIONS = ("generate_parameters", "generate_kwargs")
_EXAMPLE = 'Send {"inputs": "a text"} or {"inputs": ["a text", "another"]}.'


class Defaults:
    """What applies where a value says nothing: the parameters of the URL or the form, the model's, and the profile."""

    def __init__(self, profile: Record, shared: dict[str, Any], models_own: Mapping[str, Any]) -> None:
        self.profile = profile
        self._shared, self._models_own = shared, models_own

    @functools.cached_property
    def plain(self) -> Record:
        """For the texts that bring no parameters, and so can all have the same options."""
        return self._with(self._shared, self.profile)

    def under(self, given: dict[str, Any], dialect: Record) -> Record:
        if dialect is self.profile and given.keys() <= {"id"}:
            return _with_parameters(given, self.plain)
        aliases = sampling.ALIASES if isinstance(dialect.options, SamplingParams) else encoder.ALIASES
        return self._with(overridden(self._shared, given, aliases) if self._shared else given, dialect)

    def _with(self, given: dict[str, Any], record: Record) -> Record:
        if self._models_own:
            given = beneath(given, self._models_own, record)
        return _with_parameters(given, record)


def values(text: str, most: int, skipped: SkippedLines | None = None) -> Iterator[tuple[int, Any]]:
    """Each value, with the line that it starts on. `most` bounds the objects, each of which costs a call."""
    objects = 0

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal objects
        if (objects := objects + 1) > 3 * most:
            raise RequestError(Kind.TOO_LARGE, f"The body has more objects than {most:,} texts (max_texts) can need.")
        if len(found := dict(pairs)) < len(pairs):
            [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise RequestError(Kind.INVALID_BODY, "A key appears twice in one JSON object. Send it once.", repeated)
        return found

    # Not strict: a tab or a line break typed inside a string can only mean itself.
    decoder = json.JSONDecoder(object_pairs_hook=unique, strict=False)
    end, line, counted = 0, 1, 0
    while (start := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + _line_breaks(text, counted, start), start
        if skipped and (blank := _line_breaks(text, end, start) - (end > 0)) > 0:
            skipped.add(line - blank, blank)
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


def _line_breaks(text: str, start: int, end: int) -> int:
    return text.count("\n", start, end) + text.count("\r", start, end) - text.count("\r\n", start, end)


def to_record(value: Any, line: int | None, defaults: Defaults, most: int) -> Record:
    try:
        inputs, given, default = _split(value, defaults.profile)
        default = defaults.under(given, default)
        items, is_list = as_items(inputs, default)
        if len(items) <= most and default.style.dialect == "inputs":
            items, own_ids = ids.split(items)
            default = default._replace(ids={**default.ids, **own_ids}) if own_ids else default
    except RequestError as error:
        message = error.message if line is None else f"line {line}: {error.message}"
        raise RequestError(error.kind, message, error.got) from None
    if len(items) > most:
        raise too_many(most, len(items))
    return checked(Record(items, default.options, is_list, line, default.style, default.ids))


def checked(record: Record) -> Record:
    """From a record that holds whatever the body gave."""
    if isinstance(record.options, ZeroShotOptions) and not record.options.candidate_labels:
        raise RequestError(Kind.INVALID_PARAMETER, 'Send "parameters": {"candidate_labels": ["a label", "another"]}.')
    return record._replace(texts=as_texts(record))


def _with_parameters(given: dict[str, Any], default: Record) -> Record:
    if "id" in given and default.style.dialect == "inputs":  # The other dialects' replies have no place for it.
        given = dict(given)
        default = default._replace(ids={None: ids.checked(given.pop("id"))})
    if not given:
        return default
    options: Options
    if isinstance(default.options, SamplingParams):
        options, style = sampling.read_sampling_params(given, default.options, default.style)
    else:
        options, style = encoder.read_options(given, default.options, default.style)
    return default._replace(options=options, style=style)


def too_many(most: int, count: int | None = None) -> RequestError:
    has = f"{count:,} texts" if count else "too many texts"
    return RequestError(Kind.TOO_LARGE, f"The request has {has}; the limit is {most:,} (max_texts). Split it.")


def _split(value: Any, default: Record) -> tuple[Any, dict[str, Any], Record]:
    """The inputs, the parameters, and the defaults of the body's dialect."""
    if isinstance(value, str) and _is_serialised(value.strip()):
        message = (
            "The body is a JSON string that holds JSON, so it was probably serialised twice. Serialise it once. "
            'To have such a text read as it is, send it as {"inputs": ...}.'
        )
        raise RequestError(Kind.INVALID_BODY, message)
    if not isinstance(value, dict):
        return value, {}, default
    generating = isinstance(default.options, SamplingParams)
    if generating and value.keys() & openai.KEYS and "inputs" not in value:
        return openai.split(value, default)
    if found := by_keys.split(value, default):
        return found.inputs, _flattened(found.rest, generating), found.default
    key = "inputs" if "inputs" in value else "text"
    if key not in value:
        first = (next(iter(value)),) if value else ()
        raise RequestError(Kind.INVALID_INPUT, f'The JSON object has no "inputs". {_EXAMPLE}', *first)
    inputs, given = value[key], {name: each for name, each in value.items() if name != key}
    if key == "text":
        if generating or default.style.profile == TORCHSERVE:  # The example's clients send one for Captum.
            given.pop("target", None)
        if "text_pair" in given:
            inputs = {"text": inputs, "text_pair": given.pop("text_pair")}
    return inputs, _flattened(given, generating), default


def _is_serialised(text: str) -> bool:
    """Whether it is the source of a body. A list without texts, such as the footnote [1], is none."""
    if _PYTHON_DICT.match(text):
        return text.endswith("}")
    if not text.startswith(("{", "[")) or '"' not in text:
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _flattened(given: dict[str, Any], generating: bool) -> dict[str, Any]:
    """Parameters may stand beside the inputs, or in objects of their own."""
    for section in _SECTIONS + _GENERATION_SECTIONS if generating else _SECTIONS:
        if (inner := given.pop(section, None)) is None:
            continue
        if not isinstance(inner, dict):
            raise RequestError(Kind.INVALID_PARAMETER, f"{section} must be a JSON object.", inner)
        if twice := given.keys() & inner.keys():
            raise RequestError(Kind.INVALID_PARAMETER, "A parameter is given twice. Send it once.", min(twice))
        given |= inner
    return given
