"""One request on one instance: from the service's `open` until the last part of the reply is sent."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import anyio
from ts.context import Context, RequestProcessor

from safeserve.builtin.client_routes import TOKENIZE, ClientRoute, unwrapped
from safeserve.builtin.exchange import Exchange
from safeserve.builtin.instance import Instance
from safeserve.builtin.model import Model
from safeserve.builtin.roles import Role, all_roles
from safeserve.builtin.threads import Threads
from safeserve.core.errors import Kind, RequestError
from safeserve.hosts import contexts
from safeserve.wire.message import JSON, Incoming, Part, Reply

_MARGIN = 1.0  # seconds by which the limit on hooks follows the supervisor's own


class Call:
    def __init__(
        self, key: str, exchange: Exchange, route: ClientRoute | None, model: Model, instance: Instance
    ) -> None:
        self._key, self._exchange, self._route, self._name = key, exchange, route, model.name
        self._instance, self._version, self._service = instance, instance.version, instance.service
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._on_thread: Future[Reply | None] | None = None  # the last step that was handed to one

    async def run(self, parts: dict[str, Part], threads: Threads | None) -> None:
        """Without `threads`, the event loop does the parsing and the rendering. It may be cancelled at any point."""
        self._check_role()
        headers = self._exchange.headers | ({"accept": JSON} if self._route else {})
        context = self._context_for_hooks() if self._version.hooks.defined else None
        incoming = Incoming(
            parts, headers, context=context, name=self._exchange.name, wants_tokens=self._route is TOKENIZE
        )
        seconds = self._version.settings.request_timeout
        self._instance.open_requests += 1
        try:
            with anyio.move_on_after(seconds + _MARGIN if context else math.inf) as limit:
                await self._converse(incoming, self._version.hook_thread or threads)
            if limit.cancelled_caught:
                raise RequestError(
                    Kind.TIMEOUT, f"The model's hooks were not done within {seconds:g} s (request_timeout)."
                )
        finally:
            self._instance.end_request()
            if self._on_thread:  # A step that is under way has to end first.
                self._on_thread.add_done_callback(lambda _: self._drop())
            else:
                self._drop()

    async def _converse(self, incoming: Incoming, threads: Threads | None) -> None:
        reply = await self._step(threads, lambda: self._service.open({self._key: incoming}, self._wake))
        while True:
            if reply:
                headers = contexts.reply_headers(incoming.context) if incoming.context else {}
                await self._exchange.send(reply, headers | {"x-safeserve-model": self._service.model_version})
                if not reply.more:
                    return
            await self._news.wait()
            self._news.clear()
            reply = await self._step(threads, lambda: self._service.collect(0, self._key))

    async def _step(self, threads: Threads | None, step: Callable[[], dict[str, Reply]]) -> Reply | None:
        if threads is None:
            return self._shaped(step)
        self._on_thread = threads.submit(self._shaped, step)
        return await asyncio.wrap_future(self._on_thread)

    def _shaped(self, step: Callable[[], dict[str, Reply]]) -> Reply | None:
        """TGI gives one prompt's tokens unnested, as it does its completion. An output_fn's reply stays as it is."""
        reply = step().get(self._key)
        if self._route is TOKENIZE:
            unwraps = self._version.role is Role.GENERATOR
        else:
            unwraps = bool(self._route and self._route.unwraps and not self._version.hooks.defined)
        return unwrapped(reply) if reply and unwraps else reply

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._news.set)

    def _drop(self) -> None:
        if self._service.holds(self._key):
            self._service.drop(self._key)

    def _check_role(self) -> None:
        role, route = self._version.role, self._route
        if route and route.roles and not all_roles(role, self._service.info).intersection(route.roles):
            message = f"{self._name} is a {role.noun}, which {route.path} is not for. Post to {role.routes} instead."
            raise RequestError(Kind.NOT_SUPPORTED, message)

    def _context_for_hooks(self) -> Any:
        """Hooks are written against TorchServe's, and find a header under any usual spelling."""
        context, given = Context(self._name, str(self._version.spec.folder), {}, 1, None, ""), self._exchange.headers
        context.request_ids = {0: self._exchange.name}
        context.request_processor = [RequestProcessor(given | {name.title(): value for name, value in given.items()})]
        return context
