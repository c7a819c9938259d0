"""TorchServe's and MMS's context: a request is read from it, and its reply's status and headers are set on it."""

import copy
import json
import re
from typing import Any

from safeserve.core.log import log
from safeserve.wire.message import JSON, Incoming, Part, Reply

_MMS_HEADER_BYTES = 512
HOOK_BYTES, _MMS_HOOK_BYTES = 8192, 120  # of headers
_LENGTH_BYTES = 8  # that go with each header


def is_torchserve(context: Any) -> bool:
    return type(context).__module__.startswith("ts.")


def read_request(fields: dict[str, Any], context: Any, place: int) -> Incoming:
    """The host keeps each field's content type among the headers, as a dict under the field's name."""
    raw_headers, parts = context.get_all_request_header(place), {}
    for name, value in fields.items():
        about = raw_headers.get(name)
        if isinstance(value, bytes | bytearray):
            parts[name] = Part(value, about.get("content-type", "") if isinstance(about, dict) else "")
        else:  # An envelope, or a handler that wraps ours, has already parsed it.
            parts[name] = Part(json.dumps(value).encode(), JSON)
    headers = {name.lower(): value for name, value in raw_headers.items() if isinstance(value, str)}
    # A gRPC call has no Host header, and streaming into a unary one would wedge TorchServe.
    return Incoming(
        parts,
        headers,
        can_stream=is_torchserve(context) and "host" in headers,
        wants_status=headers.get("describe") == "True",  # TorchServe's GET /models/NAME?customized=true
        wants_attributions=headers.get("explain") == "True",  # its /explanations/NAME
    )


def describe_reply(context: Any, place: int, reply: Reply) -> None:
    context.set_response_status(reply.status, "", place)  # Any other phrase can kill the worker.
    theirs = {name.lower() for name in reply.headers}  # A hook's own value outranks ours.
    headers = {
        **{name: text for name, text in reply.for_sagemaker.items() if name.lower() not in theirs},
        **reply.headers,
    }
    for name, value in headers.items():
        context.set_response_header(place, name, value)
    context.set_response_header(place, "content-type", reply.content_type)
    warning = reply.warning
    if not is_torchserve(context):
        # MMS sizes each read by the replies before it, and drops the worker if a read ends inside the headers.
        others = sum(_LENGTH_BYTES + len(name) + len(value) for name, value in headers.items())
        size = max(len("none"), _MMS_HEADER_BYTES - 2 * len(reply.content_type) - others)
        warning = (warning or "none")[:size].ljust(size)
    if warning:
        context.set_response_header(place, "X-Safeserve-Warning", warning)


def for_one_request(context: Any, place: int) -> Any:
    """A copy in which this request is number 0. The host has a single context, and many requests are open at once."""
    own = copy.copy(context)
    vars(own).update({name: dict(value) for name, value in vars(context).items() if type(value) is dict})
    own.request_ids = {0: context.request_ids[place]}
    processor = context.request_processor[place]
    own.request_processor = [type(processor)(processor.get_request_properties())]
    return own


def reply_headers(own: Any, room: int | None = None) -> dict[str, str]:
    """Those that a hook has set on its request's context, as far as the host's worker survives them."""
    kept, room = {}, room or (HOOK_BYTES if is_torchserve(own) else _MMS_HOOK_BYTES)
    for name, value in own.get_response_headers(0).items():
        name, value = str(name), re.sub(r"[^ -~]", "?", str(value))
        if name.lower() == "content-type":
            continue
        if re.fullmatch(r"[A-Za-z0-9-]+", name) and (size := _LENGTH_BYTES + len(name) + len(value)) <= room:
            kept[name], room = value, room - size
        else:
            log.warning("a header that a hook has set is left out: its name is not plain, or the host has no room")
    return kept
