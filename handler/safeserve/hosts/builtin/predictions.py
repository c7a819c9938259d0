"""Reads a request, and finds the model that it is for."""

import asyncio
import contextlib
import itertools
import time
from typing import Any, NamedTuple

import anyio

from safeserve.core.errors import Kind, RequestError, Stopping
from safeserve.core.log import about_model
from safeserve.core.settings import Settings
from safeserve.hosts.builtin import client_routes, parts
from safeserve.hosts.builtin.call import SMALL_BODY, Call
from safeserve.hosts.builtin.client_routes import TOKENIZE, ClientRoute
from safeserve.hosts.builtin.exchange import CallerLeft, Exchange
from safeserve.hosts.builtin.lanes import Lanes
from safeserve.hosts.builtin.model import ServedModel
from safeserve.hosts.builtin.models import Models
from safeserve.hosts.builtin.roles import Role
from safeserve.hosts.builtin.shares import Claim, Shares, share_cores
from safeserve.service.admission import most_open_bytes
from safeserve.wire.formats import forms, json_body, media
from safeserve.wire.message import JSON, Incoming, Part

# The clients of these dialects fill in `model` even if their user has named none, and the reply repeats it. So it
# counts only where nothing else says which model is meant.
_ECHOING_KEYS = {"input", "prompt", "messages", "documents"}
_PLACEHOLDERS = ("dummy", "tgi")  # what Hugging Face's clients and examples call a model that is known by its URL
_NAME_FIELDS = ("model", "model_name")


class _Parsed(NamedTuple):
    parts: dict[str, Part]
    value: dict[str, Any] | None  # the body, if it had to be parsed
    edited: bool  # The value is no longer what the caller wrote.
    name: str | None  # of the model
    roles: tuple[Role, ...]  # of the models that it may be for; none: any


class Predictions:
    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings
        self._shares = Shares(self._bytes_for_one, models.most_connections)
        self._lanes = Lanes()  # for the bodies that have to say which model they are for
        self._numbers = itertools.count()
        self.open_requests = 0
        self.last_request_at = 0.0
        self.closed = False

    def model_in_url(self, exchange: Exchange) -> ServedModel | None:
        if name := exchange.scope["path_params"].get("name"):
            return self._models.named(name)
        if query := exchange.scope["query_string"]:
            found = parts.split(bytearray(), "", query)
            if name := next((found[key].content.decode(errors="replace") for key in _NAME_FIELDS if key in found), ""):
                return self._models.named(name)
        return None

    async def answer(self, exchange: Exchange, route: ClientRoute | None = None, explains: bool = False) -> None:
        """Without a route, the body's keys say what is wanted, as on the other hosts."""
        in_url = self.model_in_url(exchange)
        exchange.model = in_url or self._models.only
        if self.closed:
            raise Stopping("The server is stopping.", 1)
        media.check_uncompressed(exchange.headers)
        with contextlib.ExitStack() as held:
            self.open_requests += 1
            held.callback(self._count_the_end)
            held.callback((claim := Claim(self._shares, exchange.model)).release)
            body = await exchange.read(self._largest_body(exchange.model), claim.count_bytes)
            # From here on, the caller's departure cancels whatever the request is waiting for.
            with anyio.CancelScope() as scope:
                departure = asyncio.create_task(exchange.wait_for_departure())
                departure.add_done_callback(lambda _: scope.cancel())
                held.callback(departure.cancel)
                if len(body) > SMALL_BODY:
                    lane = (exchange.model.lanes if exchange.model else self._lanes).for_size(len(body))
                    parsed = await asyncio.wrap_future(lane.submit(self._parse, exchange, body, route))
                else:
                    parsed = self._parse(exchange, body, route)
                exchange.model = model = await self._choose(in_url, parsed)
                about_model.set(model.label)
                claim.settle_on(model, len(body))
                await self._call(exchange, route, model, parsed, explains)
            if scope.cancelled_caught:
                raise CallerLeft

    async def _call(
        self, exchange: Exchange, route: ClientRoute | None, model: ServedModel, parsed: _Parsed, explains: bool
    ) -> None:
        instance = await model.ready()
        if not instance.open_requests:
            share_cores(self._models.memory.instances, instance)
        incoming = Incoming(
            parsed.parts,
            exchange.headers,
            name=exchange.name,
            value=None if instance.version.hooks.defined and not parsed.edited else parsed.value,  # They get the bytes.
            rules=exchange.rules,
            wants_tokens=route is TOKENIZE,
            wants_attributions=explains,
        )
        await Call(str(next(self._numbers)), exchange, route, model, instance).run(incoming)

    def _count_the_end(self) -> None:
        self.open_requests -= 1
        self.last_request_at = time.monotonic()

    def _largest_body(self, model: ServedModel | None) -> int:
        """A model's own settings may allow more than the server's."""
        own = (each.settings.max_body_bytes for each in ([model] if model else self._models))
        return max([self._settings.max_body_bytes, *own])

    def _bytes_for_one(self) -> int:
        return max(map(most_open_bytes, [self._settings, *(model.settings for model in self._models)]))

    def _parse(self, exchange: Exchange, body: bytearray, route: ClientRoute | None) -> _Parsed:
        content_type, query = exchange.headers.get("content-type", ""), exchange.scope["query_string"]
        # A client's route takes only JSON, so it needs no label, and curl's wrong one does no harm.
        found = parts.split(body, JSON if route else content_type, query)
        names = [found.pop(key).content.decode(errors="replace") for key in _NAME_FIELDS if key in found]
        known = names[0] if names else exchange.model.name if exchange.model else None
        value = None
        if route:
            if unknown := found.keys() - {"body"}:
                raise RequestError(Kind.INVALID_PARAMETER, "This route takes its parameters in the body.", min(unknown))
            value = route.checked(_one_value(body, content_type, self._settings.max_texts))
        elif "body" in found and (not known or b'"model"' in body):
            with contextlib.suppress(RequestError):  # It may be lines or rows. Any fault is the service's to name.
                value = _one_value(body, content_type, self._settings.max_texts)
        if not isinstance(value, dict):
            return _Parsed(found, None, False, _one_name(names), ())
        echoed = "inputs" not in value and bool(value.keys() & _ECHOING_KEYS)
        # Where the model is known, another value may be meant for its input_fn. If it has none, the service refuses it.
        names_it = value.get("model") is not None and (not known or (not echoed and (route or value["model"] == known)))
        if names_it and not isinstance(value["model"], str):
            raise RequestError(Kind.INVALID_PARAMETER, "model must be a string.", value["model"])
        if names_it and value["model"] and (value["model"] not in _PLACEHOLDERS or self._models.find(value["model"])):
            names.append(value["model"])
        if edited := bool(route or (names_it and not echoed)):
            value = {key: each for key, each in value.items() if key != "model" or echoed}
        roles = route.roles if route else client_routes.roles_for(value)
        stands_for_body = edited or content_type.partition(";")[0].lower() == JSON
        return _Parsed(found, value if stands_for_body else None, edited, _one_name(names), roles)

    async def _choose(self, in_url: ServedModel | None, parsed: _Parsed) -> ServedModel:
        if parsed.name is None:
            return in_url or await self._models.suiting(parsed.roles)
        if in_url and in_url.name != parsed.name:
            raise RequestError(Kind.INVALID_PARAMETER, f"The path names {in_url.name}, and model another.", parsed.name)
        return self._models.named(parsed.name)


def _one_name(names: list[str]) -> str | None:
    if len(set(names)) > 1:
        raise RequestError(Kind.INVALID_PARAMETER, "The request names two models. Name one.")
    return names[0] if names else None


def _one_value(body: bytearray, content_type: str, most_texts: int) -> Any:
    values = list(itertools.islice(json_body.values(media.to_text(body, content_type), most_texts), 2))
    if len(values) != 1:
        raise RequestError(Kind.INVALID_BODY, "This route takes one JSON object." if values else forms.EMPTY)
    return values[0][1]
