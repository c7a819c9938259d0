"""A request's way to its model and back."""

import asyncio
import contextlib
import contextvars
import dataclasses
import itertools
import json
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ts.context import Context, RequestProcessor

from safeserve.builtin import client_routes, parts
from safeserve.builtin.client_routes import TOKENIZE, ClientRoute
from safeserve.builtin.exchange import Exchange
from safeserve.builtin.instance import Instance
from safeserve.builtin.model import Model
from safeserve.builtin.models import Models
from safeserve.builtin.roles import Role, all_roles
from safeserve.core.errors import Kind, RequestError
from safeserve.core.log import about_model
from safeserve.core.settings import Settings
from safeserve.hosts import contexts
from safeserve.service.admission import Admission
from safeserve.wire.formats import forms, json_body, media
from safeserve.wire.message import JSON, Incoming, Part, Reply

T = TypeVar("T")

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
        self._threads = ThreadPoolExecutor(4, "safeserve-wire")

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
            threads = self._threads if len(body) > _SMALL_BODY else None
            parsed = await _call(threads, self._parse, exchange, body, route)
            model = await self._choose(model, parsed)
            about_model.set(model.label)
            exchange.model = model
            instance = await model.ready(self._settings)
            instance.open_requests += 1
            try:
                if route:
                    _check_role(route, model, instance)
                headers = exchange.headers | ({"accept": JSON} if route else {})
                incoming = Incoming(parsed.parts, headers, name=exchange.name, wants_tokens=route is TOKENIZE)
                if instance.version.hooks.defined:
                    incoming = incoming._replace(context=_context_for_hooks(model, instance, exchange))
                await _run(instance, key, incoming, exchange, route, instance.version.hook_thread or threads)
            finally:
                instance.open_requests -= 1
                instance.used_at = time.monotonic()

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
        named = self._models.single or names or "name" in exchange.scope["path_params"]
        value = None
        if route:
            value = route.checked(_one_value(body, content_type, self._settings.max_texts))
        elif "body" in found and not self._models.single and (not named or b'"model"' in body):
            with contextlib.suppress(RequestError):  # It may be lines or rows. Any fault is the service's to name.
                value = _one_value(body, content_type, self._settings.max_texts)
        if not isinstance(value, dict):
            value = {}
        echoed = "inputs" not in value and bool(value.keys() & _ECHOING_KEYS)
        if not isinstance(in_body := value.get("model"), str | None):
            raise RequestError(Kind.INVALID_PARAMETER, "model must be a string.", in_body)
        if in_body and not (echoed and named):
            names.append(in_body)
        if len(set(names)) > 1:
            raise RequestError(Kind.INVALID_PARAMETER, "The request names two models. Name one.")
        if route or ("model" in value and not echoed):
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


def _check_role(route: ClientRoute, model: Model, instance: Instance) -> None:
    role = instance.version.role
    if route.roles and not all_roles(role, instance.service.info).intersection(route.roles):
        message = f"{model.name} is a {role.noun}, which {route.path} is not for. Post to {role.routes} instead."
        raise RequestError(Kind.NOT_SUPPORTED, message)


def _context_for_hooks(model: Model, instance: Instance, exchange: Exchange) -> Any:
    """Hooks are written against TorchServe's, and find a header under any usual spelling."""
    context = Context(model.name, str(instance.version.spec.folder), {}, 1, None, "")
    headers = exchange.headers | {name.title(): value for name, value in exchange.headers.items()}
    context.request_ids, context.request_processor = {0: exchange.name}, [RequestProcessor(headers)]
    return context


async def _call(threads: Executor | None, function: Callable[..., T], *arguments: Any) -> T:
    if threads is None:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(
        threads, contextvars.copy_context().run, function, *arguments
    )


async def _run(
    instance: Instance,
    key: str,
    incoming: Incoming,
    exchange: Exchange,
    route: ClientRoute | None,
    threads: Executor | None,
) -> None:
    service, loop, news = instance.service, asyncio.get_running_loop(), asyncio.Event()
    departure = loop.create_task(exchange.wait_for_departure())
    departure.add_done_callback(lambda _: news.set())
    try:
        replies = await _call(threads, service.open, {key: incoming}, lambda: loop.call_soon_threadsafe(news.set))
        while True:
            if reply := replies.get(key):
                headers = contexts.reply_headers(incoming.context) if incoming.context else {}
                await exchange.send(
                    _shaped(reply, route, instance), headers | {"x-safeserve-model": service.model_version}
                )
                if not reply.more:
                    return
            await news.wait()
            news.clear()
            if departure.done():
                return
            replies = await _call(threads, service.collect, 0, key)
    finally:
        departure.cancel()
        if service.holds(key):
            service.abandon(key)


def _shaped(reply: Reply, route: ClientRoute | None, instance: Instance) -> Reply:
    """TGI gives one prompt's tokens unnested, as it does its completion. An output_fn's reply stays as it is."""
    if route is TOKENIZE:
        unwraps = instance.version.role is Role.GENERATOR
    else:
        unwraps = bool(route and route.unwraps and not instance.version.hooks.defined)
    return client_routes.unwrapped(reply) if unwraps else reply
