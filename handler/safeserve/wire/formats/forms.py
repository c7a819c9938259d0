"""Finds the body and the parameters among what the host hands over: a form's fields, and the URL's parameters."""

import json
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.wire.formats import json_body, media
from safeserve.wire.message import Incoming, Part

EMPTY = 'The body is empty. Send {"inputs": "a text"}.'

_TEXT_FIELDS = ("data", "body", "inputs", "text")
_TEXT_PARAMETERS = ("stop", "prompt", "prompt_name", "input_type", "candidate_labels", "targets", "ignore_labels")
_CURL_ADVICE = "With curl -d, add -H 'Content-Type: application/json'."


def split(incoming: Incoming) -> tuple[Part, dict[str, Any]]:
    """The part that holds the texts, and the parameters that all the other parts give."""
    parts = dict(incoming.parts)
    parts.pop("model_name", None)  # With it, the host has chosen the model for /invocations.
    parameters = _read_object(parts.pop("parameters")) if "parameters" in parts else {}
    content_type = incoming.headers.get("content-type", "")
    encoded_form = content_type.lower().startswith("application/x-www-form-urlencoded")
    is_form = incoming.value is None and (encoded_form or content_type.lower().startswith("multipart/"))
    if "body" in parts and not is_form:
        body = parts.pop("body")
        body = Part(body.content, content_type or body.content_type)
    else:
        body = parts.pop(_text_field(parts, encoded_form))
    if twice := parameters.keys() & parts.keys():
        raise RequestError(Kind.INVALID_PARAMETER, "A parameter is given twice. Send it once.", min(twice))
    return body, parameters | {name: read_value(name, part) for name, part in parts.items()}


def _text_field(parts: dict[str, Part], encoded_form: bool) -> str:
    named = [name for name in parts if name in _TEXT_FIELDS]
    if encoded_form and not named:  # With no Content-Type, curl -d claims to send a form.
        raise RequestError(Kind.INVALID_BODY, f'The body came as a form with no field named "data". {_CURL_ADVICE}')
    files = [name for name, part in parts.items() if part.content_type]
    if len(candidates := named or files or list(parts)) == 1:
        return candidates[0]
    message = f'The form has {len(candidates)} fields. Send the texts in one field, and any options in "parameters".'
    raise RequestError(Kind.INVALID_BODY, message if parts else EMPTY)


def _read_object(part: Part) -> dict[str, Any]:
    found = [value for _, value in json_body.values(media.to_text(*part), most=1)]
    if len(found) != 1 or not isinstance(found[0], dict):
        raise RequestError(Kind.INVALID_PARAMETER, '"parameters" must hold one JSON object.')
    return found[0]


def read_value(name: str, part: Part) -> Any:
    """As JSON if it is that, like 3 or false, and else as the text itself."""
    text = media.to_text(*part)
    if name in _TEXT_PARAMETERS and not text.startswith("["):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)  # as Python's clients write them
    except (ValueError, RecursionError):
        return text
