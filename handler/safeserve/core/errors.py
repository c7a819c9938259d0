"""The one table of request errors, and the error that stops a start."""

import json
from enum import Enum
from typing import Any

_ABSENT: Any = ...


class Kind(Enum):
    """Why a request failed: its HTTP status, and the coarser `error_type` that Hugging Face clients switch on."""

    INVALID_BODY = ("invalid_body", 400, "validation")
    INVALID_INPUT = ("invalid_input", 400, "validation")
    INVALID_PARAMETER = ("invalid_parameter", 400, "validation")
    TEXT_TOO_LONG = ("text_too_long", 400, "validation")
    NOT_SUPPORTED = ("not_supported", 400, "validation")
    NOT_ACCEPTABLE = ("not_acceptable", 406, "validation")
    TOO_LARGE = ("too_large", 413, "validation")
    UNSUPPORTED_TYPE = ("unsupported_type", 415, "validation")
    MODEL_FAILED = ("model_failed", 500, "generation")
    INTERNAL = ("internal", 500, "generation")
    UNAVAILABLE = ("unavailable", 503, "overloaded")
    OVERLOADED = ("overloaded", 503, "overloaded")
    TIMEOUT = ("timeout", 504, "overloaded")

    def __init__(self, label: str, status: int, error_type: str) -> None:
        self.label = label
        self.status = status
        self.error_type = error_type


class RequestError(Exception):
    """One request's failure. `message` is safe to log; whatever the caller wrote goes in `got`, for the reply only."""

    def __init__(self, kind: Kind, message: str, got: Any = _ABSENT, index: int | None = None) -> None:
        super().__init__(kind, message, got, index)
        self.kind = kind
        self.message = message
        self.got = got
        # The engine knows a text only by its position. The wire knows what the caller called it.
        self.index = index

    @property
    def reply(self) -> str:
        return self.message if self.got is _ABSENT else f"{self.message} Got: {_shown(self.got)}."


class Refusal(RequestError):
    """There is no room for the request now."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(Kind.OVERLOADED, f"{message} Try again in {retry_after} s.")
        self.retry_after = retry_after


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value[:61] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


class StartError(Exception):
    """The model cannot be served. The message names the cause and, where one is known, the remedy."""
