"""One call from the host: a batch of requests in, and their replies out by whichever means the host has."""

import json
from typing import Any

from safeserve.hosts.service import Service
from safeserve.wire.message import JSON, Incoming, Part, Reply

_MMS_HEADER_BYTES = 256
_RESENT_BYTES_PER_SECOND = 20e6


def is_torchserve(context: Any) -> bool:
    return type(context).__module__.startswith("ts.")


class Batches:
    def __init__(self, service: Service, continuous: bool) -> None:
        self._service = service
        self._continuous = continuous
        # How long a new request may wait in the host's queue. An encoder's short requests end the wait themselves.
        self._poll = 0.02 if service.generates else 0.2
        self._streams: set[str] = set()  # those whose first part has gone out

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        places = {request_id: place for place, request_id in context.request_ids.items()}
        self._service.keep_only(places)
        self._streams &= places.keys()
        replies = self._service.open(
            {
                request_id: _incoming(data[place], context, place)
                for request_id, place in places.items()
                if not self._service.holds(request_id)
            }
        )
        if self._continuous:
            self._answer_what_is_ready(data, context, places, replies)
        else:
            self._answer_all(context, places, replies)
        bodies = [b""] * len(data)
        for request_id, reply in replies.items():
            describe(context, places[request_id], reply)
            bodies[places[request_id]] = reply.body
        return bodies

    def handle_one(self, body: bytes | None, context: Any, place: int) -> bytes:
        """For a toolkit, which hands over one request at a time, and drops a form's fields."""
        request_id = context.request_ids[place]
        incoming = _incoming({} if body is None else {"body": body}, context, place)._replace(can_stream=False)
        reply = (self._service.open({request_id: incoming}) or self._service.collect(None))[request_id]
        describe(context, place, reply)
        return reply.body

    def _answer_what_is_ready(
        self, data: list[dict[str, Any]], context: Any, places: dict[str, int], replies: dict[str, Reply]
    ) -> None:
        """TorchServe keeps a request that the reply leaves out, and sends it again, whole, with the next batch."""
        size = sum(len(value) for fields in data for value in fields.values() if isinstance(value, bytes | bytearray))
        replies |= self._service.collect(0 if replies else self._poll + size / _RESENT_BYTES_PER_SECOND)
        context.stopping_criteria = {}
        for request_id, place in places.items():
            if (reply := replies.get(request_id)) is None:
                del context.request_ids[place]
                continue
            if reply.more:
                self._streams.add(request_id)
            # None makes it a plain reply. A stream that ends in its first part has to be one, or it gets no headers.
            ends = not reply.more if request_id in self._streams else None
            context.stopping_criteria[place] = lambda _, ends=ends: ends

    def _answer_all(self, context: Any, places: dict[str, int], replies: dict[str, Reply]) -> None:
        while len(replies) < len(places):
            for request_id, reply in self._service.collect(None).items():
                if reply.more or request_id in self._streams:
                    from ts.handler_utils.utils import send_intermediate_predict_response as send

                    place = places[request_id]
                    describe(context, place, reply)
                    send({place: reply.body}, {place: request_id}, "", 200, context)
                    self._streams.add(request_id)
                    reply = reply._replace(body=b"")
                if not reply.more:
                    replies[request_id] = reply


def describe(context: Any, place: int, reply: Reply) -> None:
    context.set_response_status(reply.status, "", place)  # Any other phrase can kill the worker.
    context.set_response_header(place, "content-type", reply.content_type)
    warning = reply.warning
    if not is_torchserve(context):
        # MMS sizes each read by the replies before it, and drops the worker if a read ends inside the headers.
        size = _MMS_HEADER_BYTES - 2 * len(reply.content_type)
        warning = (warning or "none")[:size].ljust(size)
    if warning:
        context.set_response_header(place, "X-Safeserve-Warning", warning)


def _incoming(fields: dict[str, Any], context: Any, place: int) -> Incoming:
    """The host keeps each field's content type among the headers, as a dict under the field's name."""
    raw_headers, parts = context.get_all_request_header(place), {}
    for name, value in fields.items():
        about = raw_headers.get(name)
        if isinstance(value, bytes | bytearray):
            parts[name] = Part(bytes(value), about.get("content-type", "") if isinstance(about, dict) else "")
        else:  # An envelope, or a handler that wraps ours, has already parsed it.
            parts[name] = Part(json.dumps(value).encode(), JSON)
    headers = {name.lower(): value for name, value in raw_headers.items() if isinstance(value, str)}
    # A gRPC call has no Host header, and streaming into a unary one would wedge TorchServe.
    return Incoming(parts, headers, can_stream=is_torchserve(context) and "host" in headers)
