"""A host's request to checked texts and options. Cheap limits come before costly work."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Options
from safeserve.core.settings import Settings
from safeserve.wire import csv_body, json_body, media
from safeserve.wire.message import CSV, JSON, JSON_LINES, TEXT, Incoming, Part, Record, Request
from safeserve.wire.parameters import read_options

# curl and browsers label JSON as plain text, or not at all, unless they are told otherwise.
_LOOKS_LIKE_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*["'{\]])""")
_FORM_FIELDS = ("data", "body", "inputs", "text")
_CURL_ADVICE = "With curl -d, add -H 'Content-Type: application/json'."


def decode(incoming: Incoming, settings: Settings) -> Request:
    headers = incoming.headers
    if headers.get("describe") == "True":  # TorchServe's GET /models/NAME?customized=true
        return Request(wants_status=True)
    if (size := sum(len(part.content) for part in incoming.parts.values())) > settings.max_body_bytes:
        message = f"The body has {size:,} bytes; the limit is {settings.max_body_bytes:,} (max_body_bytes). Split it."
        raise RequestError(Kind.TOO_LARGE, message)
    if (encoding := headers.get("content-encoding", "").lower()) not in ("", "identity", "utf-8", "utf8"):
        raise RequestError(Kind.UNSUPPORTED_TYPE, "Content-Encoding is not supported. Send it uncompressed.", encoding)
    part, default = _choose_part(incoming, Options(truncate=settings.truncate))
    declared = media.body_format(part.content_type)
    text = media.to_text(part.content, part.content_type)
    if not text.strip():
        raise RequestError(Kind.INVALID_BODY, 'The body is empty. Send {"inputs": "a text"}.')
    reply_type = media.reply_format(headers.get("accept", ""), JSON_LINES if declared == JSON_LINES else JSON)
    request = Request(reply_type=reply_type, by_line=declared in (JSON_LINES, CSV))

    records: Iterable[Record]
    if declared == CSV:
        records = (Record([cell], default, line=line) for line, cell in csv_body.texts(text))
    elif declared in (JSON, JSON_LINES) or _LOOKS_LIKE_JSON.match(text):
        values = json_body.values(text, settings.max_texts)
        first = list(itertools.islice(values, 2))
        if len(first) == 1 and _asks_for_status(first[0][1]):
            return Request(wants_status=True)
        request.by_line |= len(first) > 1
        records = (
            json_body.to_record(value, line if request.by_line else None, default, settings.max_texts)
            for line, value in itertools.chain(first, values)
        )
    else:
        text = text.rstrip("\x1a").strip()
        if "\n" in text and reply_type != JSON:
            message = (
                f"{TEXT} is one text, and this has several lines. For a text per line, send {JSON_LINES} or {CSV}."
            )
            raise RequestError(Kind.INVALID_BODY, message)
        records = [Record([text], default)]
    _collect(records, request, settings)
    return request


def _asks_for_status(value: Any) -> bool:
    if not isinstance(value, dict) or list(value) != ["safeserve"]:
        return False
    if value["safeserve"] != "status":
        raise RequestError(Kind.INVALID_PARAMETER, 'The one command is {"safeserve": "status"}.', value["safeserve"])
    return True


def _collect(records: Iterable[Record], request: Request, settings: Settings) -> None:
    count = 0
    for record in records:
        if (count := count + (len(record.texts) or 1)) > settings.max_texts:
            raise json_body.too_many(settings.max_texts)
        for position, text in enumerate(record.texts):
            if len(text) > settings.max_text_chars:
                limit = f"the limit is {settings.max_text_chars:,} (max_text_chars)"
                raise RequestError(Kind.TOO_LARGE, f"{record.name(position)} has {len(text):,} characters; {limit}.")
        request.records.append(record)


def _choose_part(incoming: Incoming, default: Options) -> tuple[Part, Options]:
    """The host has already split a form into fields. With no Content-Type, curl -d claims to be one."""
    parts = dict(incoming.parts)
    content_type = incoming.headers.get("content-type", "")
    encoded_form = content_type.lower().startswith("application/x-www-form-urlencoded")
    if not encoded_form and not content_type.lower().startswith("multipart/") and list(parts) == ["body"]:
        return Part(parts["body"].content, content_type or parts["body"].content_type), default
    if encoded_form and not (parts and set(parts) <= {*_FORM_FIELDS, "parameters"}):
        raise RequestError(Kind.INVALID_BODY, f'The body came as a form with no field named "data". {_CURL_ADVICE}')
    if given := parts.pop("parameters", None):
        found = [value for _, value in json_body.values(media.to_text(*given), most=1)]
        if len(found) != 1 or not isinstance(found[0], dict):
            raise RequestError(Kind.INVALID_PARAMETER, 'The form field "parameters" must hold one JSON object.')
        default = read_options(found[0], default)
    if len(parts) != 1:
        message = f'The form has {len(parts)} fields. Send the texts in one field, and any options in "parameters".'
        raise RequestError(Kind.INVALID_BODY, message if parts else 'The body is empty. Send {"inputs": "a text"}.')
    return next(iter(parts.values())), default
