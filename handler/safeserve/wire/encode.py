"""Results and errors to bytes, in the shapes of transformers' pipelines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Prediction
from safeserve.wire.message import CSV, JSON, Record, Reply, Request

_dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")
_LEAST_BYTES = {CSV: len(",0.0\n")}
_LEAST_JSON_BYTES = len('{"label":"","score":0.0},')


def json_reply(value: Any, status: int = 200) -> Reply:
    return Reply(status, JSON, _dump(value).encode())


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
        body = _csv(predictions).encode(errors="replace")
    else:
        body = "".join(_json(request, predictions)).encode()
    if len(body) > limit:
        raise _too_large(f"{len(body):,}", limit)
    return Reply(200, request.reply_type + "; charset=utf-8" * (request.reply_type == CSV), body)


def _too_large(size: str, limit: int) -> RequestError:
    message = f"The reply would have {size} bytes; the limit is {limit:,} (max_reply_bytes). "
    return RequestError(Kind.TOO_LARGE, message + "Send fewer texts, or lower top_k.")


def _answer(record: Record, prediction: Prediction) -> Any:
    flag = {"truncated": True} if prediction.truncated else {}
    scores = [{"label": label, "score": score, **flag} for label, score in prediction.scores]
    return scores[0] if record.options.best_only else scores


def _json(request: Request, predictions: list[Prediction]) -> Iterator[str]:
    remaining = iter(predictions)
    answers = [(record, [_answer(record, next(remaining)) for _ in record.texts]) for record in request.records]
    if request.by_line:
        values = [each if record.is_list else each[0] for record, each in answers]
    else:
        [(record, values)] = answers
        # The pipeline does not nest a lone text's ranked scores.
        if request.reply_type == JSON and not record.is_list and not record.options.best_only and record.options.ranked:
            values = values[0]
    if request.reply_type == JSON:
        yield _dump(values)
    else:
        yield from (_dump(value) + "\n" for value in values)


def _csv(predictions: list[Prediction]) -> str:
    """One row per text, so that the reply lines up with the request. Further labels go in further columns."""
    places = max((len(prediction.scores) for prediction in predictions), default=1)
    truncated = any(prediction.truncated for prediction in predictions)
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    more = (f"{name}_{place}" for place in range(2, places + 1) for name in ("label", "score"))
    writer.writerow(["label", "score", *more, *["truncated"] * truncated])
    for scores, cut in predictions:
        # A spreadsheet would run a label that starts like a formula.
        cells = [cell for label, score in scores for cell in ("'" * bool(_FORMULA.match(label)) + label, score)]
        writer.writerow([*cells, *[""] * (2 * places - len(cells)), *[str(cut).lower()] * truncated])
    return output.getvalue()
