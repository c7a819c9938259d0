"""Asks a model about a chunk of rows. One row's fault costs no other row its answer."""

from collections.abc import Mapping
from typing import Any

from safeserve.core import modes
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.hosts.local.session import Session
from safeserve.tools.predict.texts import Chunk, Input, Unusable
from safeserve.wire.dialects.profiles import PIPELINE
from safeserve.wire.message import JSON_LINES, RouteRules

_OF_A_ROW = (Kind.INVALID_INPUT, Kind.TEXT_TOO_LONG, Kind.TOO_LARGE, Kind.MODEL_FAILED, Kind.TIMEOUT)
_RULES = RouteRules(profile=PIPELINE, accept=JSON_LINES, pooled=True)
_WORTH_A_COMPILE = 20_000  # rows


def settings_for(rows: int) -> dict[str, Any]:
    """Defaults for a file. One mode answers every row, and nobody is waiting for a single one."""
    ladder = {} if rows >= _WORTH_A_COMPILE else {"compile": (modes.NATIVE, modes.EAGER)}
    return {"wait_for_compile": True, "request_timeout": 3600.0, "max_body_bytes": 2**26, **ladder}


def note_on_cuts(count: int, may_split: bool = True) -> str:
    remedy = " To read them whole, add -p split=paragraph." if may_split else ""
    return f"Rows that were cut to the model's limit: {count:,}.{remedy}"


def answer(session: Session, chunk: Chunk, parameters: Mapping[str, Any]) -> list[Any]:
    """For each row, what a server would reply, or an Unusable."""
    chunk = [_within(each, session.settings.max_text_chars) for each in chunk]
    usable = [each for each in chunk if not isinstance(each, Unusable)]
    answers = iter(_ask(session, usable, parameters) if usable else ())
    return [each if isinstance(each, Unusable) else next(answers) for each in chunk]


def _within(text: Input | Unusable, most: int) -> Input | Unusable:
    """Here, since the service would refuse the whole body first, and a file has no body."""
    size = 0 if isinstance(text, Unusable) else max(map(len, text.values())) if isinstance(text, dict) else len(text)
    return (
        Unusable(f"the text has {size:,} characters; the limit is {most:,} (max_text_chars).") if size > most else text
    )


def _ask(session: Session, inputs: list[Input], parameters: Mapping[str, Any]) -> list[Any]:
    try:
        return session.ask({"inputs": inputs, "parameters": parameters}, _RULES)
    except RequestError as error:
        if error.kind not in _OF_A_ROW:
            raise FatalError(error.message) from None
        if len(inputs) == 1:
            return [Unusable(error.message.replace("inputs[0]", "the text"))]
        middle = len(inputs) // 2
        return _ask(session, inputs[:middle], parameters) + _ask(session, inputs[middle:], parameters)
