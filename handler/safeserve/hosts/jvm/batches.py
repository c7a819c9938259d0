"""One call from the host: a batch of requests in, and their replies out by whichever means the host has."""

import math
import time
from dataclasses import dataclass
from typing import Any

from safeserve.core.log import log
from safeserve.hosts.jvm import contexts
from safeserve.hosts.jvm.callers import Callers
from safeserve.service.service import Service
from safeserve.wire.message import Incoming, Reply

# TorchServe sends every open request again with each call, so the more is open, the less often we return.
_RESENT_BYTES_PER_SECOND = 50e6
_RESENT_REQUESTS_PER_SECOND = 4000
_MANY_REQUESTS = 128
_LOOK_FOR_CALLERS_EVERY = 0.2


@dataclass
class _Open:
    context: Any  # the one that its hooks are given
    seen_at: float
    queued_for: float  # how long the worker had not looked at the host's queue
    streaming: bool = False  # its first part has gone out


class BatchHandler:
    def __init__(self, service: Service, continuous: bool, hooked: bool = False, port: int | None = None) -> None:
        """With `port`, where the host listens, the requests of callers who have left are dropped."""
        self._service = service
        self._continuous = continuous
        self._hooked = hooked
        self._port = port
        # How long a new request may wait in the host's queue. An encoder's short requests end the wait themselves.
        self._poll = 0.02 if service.generates else 0.2
        self._open: dict[str, _Open] = {}
        self._last_call_took = math.inf
        self._looked_at = 0.0

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        began = time.monotonic()
        places = {request_id: place for place, request_id in context.request_ids.items()}
        self._service.keep_only(places)
        self._open = {name: each for name, each in self._open.items() if self._service.holds(name)}
        new = {name: place for name, place in places.items() if name not in self._open}
        replies = self._service.open(
            {name: self._read(data[place], context, place, began) for name, place in new.items()}
        )
        if self._continuous:
            self._answer_what_is_ready(data, context, places, replies)
        else:
            self._answer_all(context, places, replies)
        bodies = [b""] * len(data)
        for request_id, reply in replies.items():
            self._describe(context, places[request_id], request_id, reply)
            bodies[places[request_id]] = reply.body
        self._last_call_took = time.monotonic() - began
        return bodies

    def handle_one(self, body: bytes | None, context: Any, place: int) -> bytes:
        """For a toolkit, which hands over one request at a time, and drops a form's fields."""
        request_id = context.request_ids[place]
        incoming = self._read({} if body is None else {"body": body}, context, place, time.monotonic())
        replies = self._service.open({request_id: incoming._replace(can_stream=False)}) or self._service.collect(None)
        self._describe(context, place, request_id, replies[request_id])
        del self._open[request_id]
        return replies[request_id].body

    def _read(self, fields: dict[str, Any], context: Any, place: int, now: float) -> Incoming:
        own = contexts.for_one_request(context, place) if self._hooked else None
        self._open[context.request_ids[place]] = _Open(own, now, self._last_call_took)
        return contexts.read_request(fields, context, place)._replace(context=own)

    def _describe(self, context: Any, place: int, request_id: str, reply: Reply) -> None:
        own = self._open[request_id].context
        headers = {**(contexts.reply_headers(own) if own else {}), **reply.headers}
        contexts.describe_reply(context, place, reply._replace(headers=headers))
        context.set_response_header(place, "X-Safeserve-Model", self._service.model_version)

    def _answer_what_is_ready(
        self, data: list[dict[str, Any]], context: Any, places: dict[str, int], replies: dict[str, Reply]
    ) -> None:
        """TorchServe keeps a request that the reply leaves out, and sends it again, whole, with the next batch."""
        for request_id in self._left():
            replies[request_id] = self._service.abandon(request_id)
        if len(places) > _MANY_REQUESTS:
            time.sleep((len(places) - len(replies)) / _RESENT_REQUESTS_PER_SECOND)
        size = sum(len(value) for fields in data for value in fields.values() if isinstance(value, bytes | bytearray))
        replies |= self._service.collect(0 if replies else self._poll + size / _RESENT_BYTES_PER_SECOND)
        context.stopping_criteria = {}
        for request_id, place in places.items():
            if (reply := replies.get(request_id)) is None:
                del context.request_ids[place]
                continue
            self._open[request_id].streaming |= reply.more
            # None makes it a plain reply. A stream that ends in its first part has to be one, or it gets no headers.
            ends = not reply.more if self._open[request_id].streaming else None
            context.stopping_criteria[place] = lambda _, ends=ends: ends

    def _left(self) -> list[str]:
        """The requests whose callers have left. Once a stream has begun, TorchServe sees to that itself."""
        now = time.monotonic()
        if self._port is None or now - self._looked_at < _LOOK_FOR_CALLERS_EVERY:
            return []
        suspects = {name: each for name, each in self._open.items() if self._service.holds(name) and not each.streaming}
        if all(now - each.seen_at < _LOOK_FOR_CALLERS_EVERY for each in suspects.values()):
            return []
        self._looked_at = now
        try:
            # Twice, because the kernel's list can miss a connection while others close.
            for _ in range(2):
                callers = Callers(self._port)
                suspects = {
                    name: each for name, each in suspects.items() if callers.has_left(each.seen_at, each.queued_for)
                }
                if not suspects:
                    break
        except OSError as error:
            log.warning("the work of callers who leave cannot be dropped on this machine: %s", error)
            self._port = None
            return []
        return list(suspects)

    def _answer_all(self, context: Any, places: dict[str, int], replies: dict[str, Reply]) -> None:
        while len(replies) < len(places):
            for request_id, reply in self._service.collect(None).items():
                if reply.more or self._open[request_id].streaming:
                    from ts.handler_utils.utils import send_intermediate_predict_response as send

                    place = places[request_id]
                    self._describe(context, place, request_id, reply)
                    send({place: reply.body}, {place: request_id}, "", 200, context)
                    self._open[request_id].streaming = True
                    reply = reply._replace(body=b"")
                if not reply.more:
                    replies[request_id] = reply
