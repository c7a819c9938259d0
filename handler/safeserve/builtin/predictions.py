"""Reads a request, and finds the model that it is for."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import time
from typing import Any, NamedTuple

import anyio

from safeserve.builtin import client_routes, parts
from safeserve.builtin.call import Call
from safeserve.builtin.client_routes import ClientRoute
from safeserve.builtin.exchange import CallerLeft, Exchange
from safeserve.builtin.model import Model
from safeserve.builtin.models import Models
from safeserve.builtin.roles import Role
from safeserve.builtin.threads import Threads
from safeserve.core.errors import Kind, RequestError
from safeserve.core.log import about_model
from safeserve.core.settings import Settings
from safeserve.service.admission import Admission
from safeserve.wire.formats import forms, json_body, media
from safeserve.wire.message import JSON, Part

_SMALL_BODY = 1024  # The event loop parses and answers such a one itself, sooner than it could hand it to a thread.
# The clients of these dialects fill in `model` even if their user has named none, and the reply repeats it. So it
# counts only where nothing else says which model is meant.
_ECHOING_KEYS = {"input", "prompt", "messages", "documents"}


class _Parsed(NamedTuple):
    parts: dict[str, Part]
    name: str | None  # of the model
    roles: tuple[Role, ...]  # of the models that it may be for; none: any


class Predictions:
    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings
        # It counts the bytes of all bodies from before they are read. Each model counts its own requests.
        self.bodies = Admission(dataclasses.replace(settings, max_open_requests=2**30), max_tokens=0)
        self.open_requests = 0
        self.last_request_at = 0.0
        self._numbers = itertools.count()
        self._threads = Threads(4)

    async def answer(self, exchange: Exchange, route: ClientRoute | None) -> None:
        """Without a route, the body's keys say what is wanted, as on the other hosts."""
        key, name = str(next(self._numbers)), exchange.scope["path_params"].get("name")
        if route and route.profile:
            exchange.headers["x-safeserve-profile"] = route.profile
        model = self._models.named(name) if name else None
        exchange.model = next(iter(self._models)) if self._models.single else model
        with contextlib.ExitStack() as held:
            self.open_requests += 1
            held.callback(self._count_the_end)

            def reserve(size: int) -> None:
                self.bodies.admit(key, size, 0, None, time.monotonic())
                held.callback(self.bodies.release, key, 0.0)

            body = await exchange.read(self._largest_body(), reserve)
            # From here on, the caller's departure cancels whatever the request is waiting for.
            with anyio.CancelScope() as scope:
                departure = asyncio.create_task(exchange.wait_for_departure())
                departure.add_done_callback(lambda _: scope.cancel())
                held.callback(departure.cancel)
                threads = self._threads if len(body) > _SMALL_BODY else None
                if threads:
                    parsed = await asyncio.wrap_future(threads.submit(self._parse, exchange, body, route))
                else:
                    parsed = self._parse(exchange, body, route)
                exchange.model = model = await self._choose(model, parsed)
                about_model.set(model.label)
                await Call(key, exchange, route, model, await model.ready()).run(parsed.parts, threads)
            if scope.cancelled_caught:
                raise CallerLeft

    def _count_the_end(self) -> None:
        self.open_requests -= 1
        self.last_request_at = time.monotonic()

    def _largest_body(self) -> int:
        """A model's own settings may allow more than the server's."""
        own = (model.version.settings.max_body_bytes for model in self._models if model.version)
        return max([self._settings.max_body_bytes, *own])

    def _parse(self, exchange: Exchange, body: bytearray, route: ClientRoute | None) -> _Parsed:
        content_type, query = exchange.headers.get("content-type", ""), exchange.scope["query_string"]
        # A client's route takes only JSON, so it needs no label, and curl's wrong one does no harm.
        found = parts.split(body, JSON if route else content_type, query)
        names = [found.pop(key).content.decode(errors="replace") for key in ("model", "model_name") if key in found]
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
            value = {}
        echoed = "inputs" not in value and bool(value.keys() & _ECHOING_KEYS)
        # Where the model is known, another value may be meant for its input_fn. If it has none, the service refuses it.
        names_it = value.get("model") is not None and (not known or (not echoed and (route or value["model"] == known)))
        if names_it and not isinstance(value["model"], str):
            raise RequestError(Kind.INVALID_PARAMETER, "model must be a string.", value["model"])
        if names_it and value["model"]:
            names.append(value["model"])
        if len(set(names)) > 1:
            raise RequestError(Kind.INVALID_PARAMETER, "The request names two models. Name one.")
        if route or (names_it and not echoed):
            kept = {key: each for key, each in value.items() if key != "model" or echoed}
            found["body"] = Part(
                json.dumps(kept, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
            )
            exchange.headers["content-type"] = JSON
        return _Parsed(found, names[0] if names else None, route.roles if route else client_routes.roles_for(value))

    async def _choose(self, in_path: Model | None, parsed: _Parsed) -> Model:
        if parsed.name is None:
            return in_path or await self._models.suiting(parsed.roles)
        if in_path and in_path.name != parsed.name:
            raise RequestError(
                Kind.INVALID_PARAMETER, f"The path names {in_path.name}, and model another.", parsed.name
            )
        return self._models.named(parsed.name)


def _one_value(body: bytearray, content_type: str, most_texts: int) -> Any:
    values = list(itertools.islice(json_body.values(media.to_text(body, content_type), most_texts), 2))
    if len(values) != 1:
        raise RequestError(Kind.INVALID_BODY, "This route takes one JSON object." if values else forms.EMPTY)
    return values[0][1]
