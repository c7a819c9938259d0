"""Results and errors to bytes, in the shapes of transformers' pipelines."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Prediction
from safeserve.wire.message import CSV, JSON, Record, Reply, Request

dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")
_LEAST_BYTES = {CSV: len(",0.0\n")}
_LEAST_JSON_BYTES = len('{"label":"","score":0.0},')


def json_reply(value: Any, status: int = 200) -> Reply:
    return Reply(status, JSON, dump(value).encode())


def error_reply(error: RequestError) -> Reply:
    """One body for every client: the SageMaker toolkit's keys, and Hugging Face's."""
    kind, text = error.kind, error.reply
    body = {"code": kind.status, "type": kind.label, "message": text, "error": text, "error_type": kind.error_type}
    return json_reply(body, kind.status)


def check_reply_can_fit(request: Request, labels: list[str], limit: int) -> None:
    """Refuses before the model runs, where even the shortest possible reply is too large."""
    overhead = _LEAST_BYTES.get(request.reply_type, _LEAST_JSON_BYTES)
    sizes = [0]
    for length in sorted(map(len, labels)):
        sizes.append(sizes[-1] + length + overhead)
    least = sum(
        len(each.texts) * sizes[min(each.options.top_k or len(labels), len(labels))] for each in request.records
    )
    if least > limit:
        raise _too_large(f"at least {least:,}", limit)


def encode(request: Request, predictions: list[Prediction], limit: int) -> Reply:
    if request.reply_type == CSV:
        return sized(to_csv(_rows(predictions)), CSV, limit)
    return sized(to_json(_values(request, predictions), request.reply_type), request.reply_type, limit)


def sized(text: str, content_type: str, limit: int) -> Reply:
    check_size(len(body := text.encode(errors="replace")), limit)
    return Reply(200, content_type + "; charset=utf-8" * content_type.startswith("text/"), body)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise _too_large(f"{size:,}", limit)


def to_json(values: Any, content_type: str) -> str:
    return dump(values) if content_type == JSON else "".join(dump(value) + "\n" for value in values)


def to_csv(rows: Iterable[list[Any]]) -> str:
    """A spreadsheet would run a text that starts like a formula, so such a text gets an apostrophe."""

    def cell(value: Any) -> str:
        text = "'" + value if isinstance(value, str) and _FORMULA.match(value) else str(value)
        # The csv module would leave a carriage return bare, since it is not in the line ending.
        return '"' + text.replace('"', '""') + '"' if re.search('[",\r\n]', text) else text

    return "".join((",".join(map(cell, row)) or '""') + "\n" for row in rows)


def _too_large(size: str, limit: int) -> RequestError:
    message = f"The reply would have {size} bytes; the limit is {limit:,} (max_reply_bytes). "
    return RequestError(Kind.TOO_LARGE, message + "Send fewer texts, or ask for less about each.")


def _answer(record: Record, prediction: Prediction) -> Any:
    flag = {"truncated": True} if prediction.truncated else {}
    scores = [{"label": label, "score": score, **flag} for label, score in prediction.scores]
    return scores[0] if record.options.best_only else scores


def _values(request: Request, predictions: list[Prediction]) -> Any:
    remaining = iter(predictions)
    answers = [(record, [_answer(record, next(remaining)) for _ in record.texts]) for record in request.records]
    if request.by_line:
        values = [each if record.is_list else each[0] for record, each in answers]
    else:
        [(record, values)] = answers
        # The pipeline does not nest a lone text's ranked scores.
        if request.reply_type == JSON and not record.is_list and not record.options.best_only and record.options.ranked:
            values = values[0]
    return values


def _rows(predictions: list[Prediction]) -> Iterator[list[Any]]:
    """One row per text, so that the reply lines up with the request. Further labels go in further columns."""
    places = max((len(prediction.scores) for prediction in predictions), default=1)
    truncated = any(prediction.truncated for prediction in predictions)
    more = (f"{name}_{place}" for place in range(2, places + 1) for name in ("label", "score"))
    yield ["label", "score", *more, *["truncated"] * truncated]
    for scores, cut in predictions:
        cells = [cell for pair in scores for cell in pair]
        yield [*cells, *[""] * (2 * places - len(cells)), *[str(cut).lower()] * truncated]
