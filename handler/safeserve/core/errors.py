"""The errors of a request, of a command, and of an engine."""

import json
from dataclasses import dataclass
from enum import Enum
from typing import Any

from safeserve.core.modes import Need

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
    # Only the built-in server gives these. The other hosts answer such requests themselves.
    UNAUTHORIZED = ("unauthorized", 401, "validation")
    FORBIDDEN = ("forbidden", 403, "validation")
    NOT_FOUND = ("not_found", 404, "validation")
    WRONG_METHOD = ("wrong_method", 405, "validation")
    TOO_SLOW = ("too_slow", 408, "validation")
    CONFLICT = ("conflict", 409, "validation")
    NO_MEMORY = ("no_memory", 507, "overloaded")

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

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        """Without what the caller wrote, since this too may be logged."""
        return f"{type(self).__name__}({self.kind.label}: {self.message})"

    def status(self, busy_status: int) -> int:
        """Hosts differ in the status that says that there is no room."""
        return busy_status if self.kind is Kind.OVERLOADED and not isinstance(self, Stopping) else self.kind.status

    @property
    def reply(self) -> str:
        return self.message if self.got is _ABSENT else f"{self.message} Got: {_shown(self.got)}."


class NotFinite(RequestError):
    """The model's output for a text has NaN or an infinity. A type with a wider range may yet answer it."""

    @classmethod
    def at(cls, index: int) -> "NotFinite":
        return cls(Kind.MODEL_FAILED, "made the model fail (its output is not finite).", index=index)


class Refusal(RequestError):
    """There is no room for the request now."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(Kind.OVERLOADED, f"{message} Try again in {retry_after} s.")
        self.retry_after = retry_after


class Stopping(Refusal):
    """There will be no room again, so the caller should turn to another server."""


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value[:61] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


class FatalError(Exception):
    """The command or the server cannot go on. The message names the cause and, where one is known, the remedy."""


@dataclass(frozen=True)
class Failure:
    """Why an engine, a mode or a precision did not work, and what to do about it."""

    cause: str
    remedy: str | None = None
    rules_out: Need | None = None
    lasting: bool = False  # it would happen again on this stack, so it may be cached
    storage: bool = False  # the cache folder is at fault, not the mode
    stale: bool = False  # the artifact is at fault, and should be built again
    outside: bool = False  # someone killed or stopped the process, so its mode is not to blame
    paste: tuple[str, ...] = ()  # the remedy as lines for a shell

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}" if self.remedy else self.cause
