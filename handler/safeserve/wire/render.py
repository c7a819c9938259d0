"""Results and errors to bytes."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from safeserve.core.errors import Kind, Refusal, RequestError
from safeserve.core.jobs import LabelScores, Prediction
from safeserve.core.options import EmbedOptions
from safeserve.core.settings import Settings
from safeserve.wire.dialects import by_keys, pipeline, profiles, torchserve_example
from safeserve.wire.message import CSV, JSON, TEXT, Reply, Request, RouteRules

dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")
_MOST_COMPARED_NUMBERS = 32_000_000  # Every vector is held until the last is done.
_PIECE = 16  # of a list's items
_LEAST_BYTES = {CSV: len(",0.0\n")}
_LEAST_JSON_BYTES = len('{"label":"","score":0.0},')


def json_reply(value: Any, status: int = 200) -> Reply:
    return Reply(status, JSON, dump(value).encode())


def error_reply(
    error: RequestError, profile: str = profiles.PIPELINE, for_openai: bool = False, busy_status: int = 503
) -> Reply:
    """The SageMaker toolkit's keys, and Hugging Face's. OpenAI's clients show `error` only if it is an object."""
    kind, text = error.kind, error.reply
    status, error_type = error.status(busy_status), kind.error_type
    if profile == profiles.TEI:
        status = 422 if status == 400 else status
        error_type = error_type.replace("generation", "backend").capitalize()
    body: dict[str, Any] = {
        "code": status,
        "type": kind.label,
        "message": text,
        "error": text,
        "error_type": error_type,
    }
    if for_openai:
        openai_type = "invalid_request_error" if status < 500 else "server_error"
        body["error"] = {"message": text, "type": openai_type, "param": None, "code": kind.label}
    headers = {"Retry-After": str(error.retry_after)} if isinstance(error, Refusal) else {}
    return json_reply(body, status)._replace(headers=headers)


def error_for_caller(
    error: RequestError, headers: Mapping[str, str], rules: RouteRules, settings: Settings, busy_status: int
) -> Reply:
    """In the shape that this route's clients expect, or else the client with these headers."""
    try:
        profile = rules.profile or profiles.of(headers, settings)
    except RequestError:  # The error may be about the profile itself.
        profile = profiles.PIPELINE
    return error_reply(error, profile, rules.openai_errors or profiles.is_openai_client(headers), busy_status)


def check_reply_can_fit(request: Request, labels: Sequence[str], limit: int, dimensions: int = 0) -> None:
    """Refuses before the model runs, where even the shortest possible reply is too large."""
    overhead = _LEAST_BYTES.get(request.reply_type, _LEAST_JSON_BYTES)
    sizes = list(itertools.accumulate((length + overhead for length in sorted(map(len, labels))), initial=0))
    if (least := sum(pipeline.least_bytes(record, sizes, dimensions) for record in request.records)) > limit:
        raise _too_large(f"at least {least:,}", limit)
    compared = sum(len(record.texts) for record in request.records if record.style.dialect == by_keys.SIMILARITY)
    sparse = any(isinstance(record.options, EmbedOptions) and record.options.sparse for record in request.records)
    if not sparse and compared * dimensions > _MOST_COMPARED_NUMBERS:
        message = f"A request may compare {_MOST_COMPARED_NUMBERS // dimensions:,} sentences with this model. Split it."
        raise RequestError(Kind.TOO_LARGE, message)


def encoder_reply(request: Request, results: Sequence[Prediction], limit: int) -> Reply:
    if request.reply_type == TEXT:
        reply = sized(torchserve_example.bare_reply(results[0]), TEXT, limit)
    elif request.reply_type == CSV:
        reply = sized(to_csv(pipeline.rows(request.records, results)), CSV, limit)
    else:
        reply = of_values(_values(request, results), request, limit)
    cut = sum(each.truncated for each in results)  # Some shapes have no place to say so.
    warning = f"{cut:,} of the {len(results):,} texts were cut to the model's limit." if cut else ""
    if any(each.uncalibrated for each in request.classified(results)):
        warning = f"{warning} The calibration is not applied, since it was fitted under other parameters.".strip()
    if request.reply_type == TEXT and isinstance(results[0], LabelScores) and results[0].unsure:
        warning = f"{warning} The model is unsure: the score is below the threshold.".strip()
    return reply._replace(warning=warning)


def of_values(values: Any, request: Request, limit: int) -> Reply:
    """One JSON value, or one for each line."""
    values = request.reshape(values) if request.reshape else values
    if request.wants_value:
        return Reply(200, request.reply_type, b"", value=values)
    text = _in_pieces(values) if request.reply_type == JSON else "".join(dump(value) + "\n" for value in values)
    return sized(text, request.reply_type, limit)


def sized(text: str, content_type: str, limit: int) -> Reply:
    check_size(len(body := text.encode(errors="replace")), limit)
    if content_type.startswith("text/"):
        content_type += "; charset=utf-8"
    return Reply(200, content_type, body)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise _too_large(f"{size:,}", limit)


def _in_pieces(value: Any) -> str:
    """The same text as `dump` gives. One call of that stops every other thread, for seconds if the reply is large."""
    if isinstance(value, dict) and isinstance(value.get("data"), list):  # OpenAI's embeddings
        return "{" + ",".join(f"{dump(name)}:{_in_pieces(each)}" for name, each in value.items()) + "}"
    if not isinstance(value, list) or len(value) <= _PIECE:
        return dump(value)
    return "[" + ",".join(dump(value[start : start + _PIECE])[1:-1] for start in range(0, len(value), _PIECE)) + "]"


def as_spreadsheet_text(value: Any) -> str:
    """A spreadsheet would run a text that starts like a formula, so such a text gets an apostrophe."""
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else str(value)


def to_csv(rows: Iterable[list[Any]]) -> str:
    def cell(value: Any) -> str:
        text = as_spreadsheet_text(value)
        # The csv module would leave a carriage return bare, since it is not in the line ending.
        return '"' + text.replace('"', '""') + '"' if re.search('[",\r\n]', text) else text

    return "".join((",".join(map(cell, row)) or '""') + "\n" for row in rows)


def _too_large(size: str, limit: int) -> RequestError:
    message = f"The reply would have {size} bytes; the limit is {limit:,} (max_reply_bytes). "
    return RequestError(Kind.TOO_LARGE, message + "Send fewer texts, or ask for less about each.")


def _values(request: Request, results: Sequence[Prediction]) -> Any:
    """One JSON value, or one for each line."""
    remaining, lines = iter(results), []
    for record in request.records:
        own = list(itertools.islice(remaining, len(record.texts)))
        if (value := pipeline.of_keyed_body(record, own)) is None:
            each = [pipeline.of_text(record, position, result) for position, result in enumerate(own)]
            if not request.by_line:
                return pipeline.of_body(record, each) if request.reply_type == JSON else each
            value = each if record.is_list else each[0]
        lines.append(value)
    return lines[0] if request.reply_type == JSON and not request.by_line else lines
