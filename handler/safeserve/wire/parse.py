"""A host's request to checked texts and options. Cheap limits come before costly work."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from safeserve.core import task_names, words
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Input, characters, cost, expect, parameter_cost
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EntityOptions,
    Options,
    QuestionOptions,
    TokenizeOptions,
    ZeroShotOptions,
)
from safeserve.core.settings import Settings
from safeserve.wire.dialects import profiles, torchserve_example
from safeserve.wire.formats import csv_body, forms, json_body, media
from safeserve.wire.message import CSV, EVENTS, JSON, JSON_LINES, TEXT, Incoming, Record, Request, SkippedLines

T = TypeVar("T")

# curl and browsers label JSON as plain text, or not at all, unless they are told otherwise.
_LOOKS_LIKE_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*["'{\]]|"\s*[{\[]\s*\\")""")
# Prose may start like that too. It has a word after the first quotation or the empty brackets, and JSON has none.
_PROSE = re.compile(r"""\s*("|(\[\s*("[^"\\]*"|'[^'\\]*')( *\])?|\[\s*\]|\{\s*\}) *[^\s,:"'\[\]{}])""")
_MOST_REPEATS = 8  # of the largest body's worth of characters
_MOST_TOKENIZED = 200_000  # An engine lists a request's tokens in one step.
_MOST_EXPLAINED = 4_000_000  # characters in all the copies of one text, which are tokenized in one step


def parse_request(
    incoming: Incoming, settings: Settings, task: str = task_names.CLASSIFICATION, sparse: bool = False
) -> Request:
    headers = incoming.headers
    if incoming.wants_status:
        return Request(wants_status=True)
    if (size := incoming.size) > settings.max_body_bytes:
        message = f"The body has {size:,} bytes; the limit is {settings.max_body_bytes:,} (max_body_bytes). Split it."
        raise RequestError(Kind.TOO_LARGE, message)
    media.check_uncompressed(headers)
    profile = incoming.rules.profile or profiles.of(headers, settings)
    part, shared = forms.split(incoming)
    if incoming.wants_attributions:
        if task not in (task_names.CLASSIFICATION, task_names.RANKING):
            raise RequestError(Kind.NOT_SUPPORTED, "Only a classifier gives explanations. Post to /predictions.")
        shared = {"attributions": True} | shared
    usual = profiles.default_record(settings, task, profile, sparse, incoming.rules)
    usual = Record([], TokenizeOptions()) if incoming.wants_tokens else usual
    defaults = json_body.Defaults(usual, shared, settings.parameters)
    declared: str | None = JSON
    text, blank = "", SkippedLines()
    parsed = [] if incoming.value is None else [(1, incoming.value)]
    if not parsed:
        declared, text = media.body_format(part.content_type), media.to_text(part.content, part.content_type)
        if not text.replace("\x1a", "").strip():  # DOS ends a file with 0x1A
            raise RequestError(Kind.INVALID_BODY, forms.EMPTY)
    request = Request(by_line=declared in (JSON_LINES, CSV), wants_value=incoming.wants_value, reshape=incoming.reshape)
    bare = False  # the body is in a form that TorchServe's example takes
    several_lines = False

    records: Iterable[Record]
    if declared == CSV:
        default = defaults.plain
        cells = csv_body.texts(text, request.skipped, isinstance(default.options, QuestionOptions))
        rows = _at_most(cells, settings.max_texts)
        records = (json_body.checked(default._replace(texts=[cell], line=line)) for line, cell in rows)
    elif values := parsed or _json_values(text, declared, settings.max_texts, profile, blank):
        if len(values) == 1 and _asks_for_status(values[0][1]):
            return Request(wants_status=True)
        request.by_line |= len(values) > 1
        if request.by_line:
            request.skipped = blank
        bare = len(values) == 1 and torchserve_example.takes(values[0][1], defaults.profile)
        records = (
            json_body.to_record(value, line if request.by_line else None, defaults, settings.max_texts)
            for line, value in values
        )
    else:
        text = _without_last_line_breaks(text)
        records, bare = [json_body.checked(defaults.plain._replace(texts=[text]))], True
        several_lines = bool(re.search("[\r\n]", text.strip()))
    _collect(records, request, settings)
    if incoming.wants_tokens:
        if sum(1 + characters(text) for text in request.job().texts) > _MOST_TOKENIZED:
            raise RequestError(Kind.TOO_LARGE, f"A request may tokenize {_MOST_TOKENIZED:,} characters. Split it.")
        return request

    offered: tuple[str, ...] = (JSON_LINES if declared == JSON_LINES else JSON, JSON, JSON_LINES, CSV)
    choose = _for_generation if task_names.generates(task) else _for_encoder
    needs_json = any(record.ids or _explains(record.options) for record in request.records)
    offered = choose(request, incoming, offered, bare and profile == profiles.TORCHSERVE and not needs_json)
    if needs_json and not (offered := tuple(each for each in offered if each in (JSON, JSON_LINES))):
        raise RequestError(Kind.INVALID_PARAMETER, "A stream has no place for an id. Leave one of them out.")
    # OpenAI's client and SageMaker's say that they accept JSON even when they ask for a stream.
    request.reply_type = EVENTS if EVENTS in offered else media.reply_format(incoming.accept, offered)
    if several_lines and request.reply_type in (JSON_LINES, CSV):
        message = f"{TEXT} is one text, and this has several lines. For a text per line, send {JSON_LINES} or {CSV}."
        raise RequestError(Kind.INVALID_BODY, message)
    return request


def _without_last_line_breaks(text: str) -> str:
    """Editors end a file with a line break, or with blank lines. No offset in a reply depends on those."""
    end = re.compile(r"[\r\n\x1a]|$").search(text, len(text.rstrip(" \t\r\n\x1a")))
    return text[: end.start()] if end else text


def _json_values(
    text: str, declared: str | None, most: int, profile: str, skipped: SkippedLines
) -> list[tuple[int, Any]]:
    """Each value with its line, or none if the body is plain text."""
    is_json = declared in (JSON, JSON_LINES)
    if not is_json and not _LOOKS_LIKE_JSON.match(text):
        return []
    try:
        if not (values := _at_most(json_body.values(text, most, skipped), most)):
            raise RequestError(Kind.INVALID_BODY, forms.EMPTY)
        return values
    except RequestError as error:
        if profile == profiles.TORCHSERVE and (value := torchserve_example.literal(text)):
            return [(1, value)]
        if is_json or error.kind is not Kind.INVALID_BODY or not _PROSE.match(text):
            raise
        return []


def _for_encoder(request: Request, incoming: Incoming, offered: tuple[str, ...], bare: bool) -> tuple[str, ...]:
    """The reply formats that suit this request."""
    records, without_rows = request.records, offered[:-1]
    if bare and not records[0].is_list and not request.by_line:
        options = records[0].options
        if isinstance(options, EntityOptions):
            records[0] = records[0]._replace(options=dataclasses.replace(options, bare=True))
            return without_rows
        if isinstance(options, ClassifyOptions | QuestionOptions) and options.merge != "none":
            return (TEXT, *offered)
    if any(record.style.dialect != "inputs" for record in records):
        return without_rows
    embeds = records and isinstance(records[0].options, EmbedOptions)
    if embeds and media.reply_format(incoming.accept, offered) == CSV:  # A row holds one vector.
        for place, record in enumerate(records):
            pooled = dataclasses.replace(expect(EmbedOptions, record.options), pooled=True)
            records[place] = record._replace(options=pooled)
    return offered


def _for_generation(request: Request, incoming: Incoming, offered: tuple[str, ...], bare: bool) -> tuple[str, ...]:
    """The reply formats that suit this request."""
    single = [record.answers for record in request.records] == [1]
    if not any(record.style.stream for record in request.records):
        if not single:
            return offered
        return (TEXT, *offered) if bare else (*offered, TEXT)
    if not single:
        raise RequestError(Kind.INVALID_PARAMETER, "A stream carries one text. Send one prompt, or leave stream out.")
    if not incoming.can_stream:
        raise RequestError(
            Kind.INVALID_PARAMETER, "This host cannot stream. Leave stream out, or use TorchServe's HTTP."
        )
    return (EVENTS,)


def _at_most(items: Iterable[T], most: int) -> list[T]:
    """Counts before anything is checked, so that a refusal is quick."""
    if len(taken := list(itertools.islice(items, most + 1))) > most:
        raise json_body.too_many(most)
    return taken


def _asks_for_status(value: Any) -> bool:
    if not isinstance(value, dict) or list(value) != ["safeserve"]:
        return False
    if value["safeserve"] != "status":
        raise RequestError(Kind.INVALID_PARAMETER, 'The one command is {"safeserve": "status"}.', value["safeserve"])
    return True


def _collect(records: Iterable[Record], request: Request, settings: Settings) -> None:
    count = repeated = 0
    for record in records:
        passes = len(record.options.candidate_labels) if isinstance(record.options, ZeroShotOptions) else 1
        if (count := count + (record.answers * passes or 1)) > settings.max_texts:
            raise json_body.too_many(settings.max_texts)
        for position, text in enumerate(record.texts):
            size = max(map(len, text)) if isinstance(text, tuple) else characters(text)
            if size > settings.max_text_chars:
                limit = f"the limit is {settings.max_text_chars:,} (max_text_chars)"
                raise RequestError(Kind.TOO_LARGE, f"{record.name(position)} has {size:,} characters; {limit}.")
            if _explains(record.options):
                _check_explainable(text, record.name(position), settings.max_windows)
            repeated += record.options.count * cost(text, record.options)
        repeated += max(1, record.answers) * parameter_cost(record.options)
        if repeated > (most := _MOST_REPEATS * settings.max_body_bytes):
            message = (
                f"With the query, prompt or parameters repeated for each text, the request has more than {most:,} "
                f"characters ({_MOST_REPEATS} times max_body_bytes). Split it, or shorten the parameters."
            )
            raise RequestError(Kind.TOO_LARGE, message)
        request.records.append(record)


def _explains(options: Options) -> bool:
    return isinstance(options, ClassifyOptions) and options.attributions


def _check_explainable(text: Input, name: str, max_windows: int) -> None:
    """Attributions take a forward pass for the whole text, and one for each word."""
    if not isinstance(text, str):
        raise RequestError(Kind.NOT_SUPPORTED, f"{name} is a pair, and attributions are for single texts.")
    count = sum(1 for _ in itertools.islice(words.spans(text), max_windows))
    if count >= max_windows:
        limit = f"the limit is {max_windows - 1:,}, one less than max_windows"
        raise RequestError(Kind.TOO_LARGE, f"{name} has too many words for attributions; {limit}.")
    if count * len(text) > _MOST_EXPLAINED:
        raise RequestError(Kind.TOO_LARGE, f"{name} is too long to be read once for each of its words. Shorten it.")
