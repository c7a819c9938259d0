"""One request on one instance: from the service's `open` until the last part of the reply is sent."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future

import anyio

from safeserve.core.errors import Kind, RequestError
from safeserve.hosts.builtin.client_routes import TOKENIZE, ClientRoute, unwrapped
from safeserve.hosts.builtin.exchange import Exchange
from safeserve.hosts.builtin.hook_context import HookContext
from safeserve.hosts.builtin.instance import Instance
from safeserve.hosts.builtin.lanes import Lane
from safeserve.hosts.builtin.model import ServedModel
from safeserve.hosts.builtin.roles import Role, all_roles
from safeserve.hosts.jvm import contexts
from safeserve.wire.message import Incoming, Reply

SMALL_BODY = 1024  # The event loop parses such a one itself, sooner than it could hand it to a thread.
_SMALL_OUTPUT = 64  # numbers for each text. With more, a shorter body already makes a long reply.
_MARGIN = 1.0  # seconds by which the limit on hooks follows the supervisor's own


class Call:
    def __init__(
        self, key: str, exchange: Exchange, route: ClientRoute | None, model: ServedModel, instance: Instance
    ) -> None:
        self._key, self._exchange, self._route, self._model = key, exchange, route, model
        self._instance, self._version, self._service = instance, instance.version, instance.service
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._on_thread: Future[dict[str, Reply]] | None = None  # the last step that was handed to one

    async def run(self, incoming: Incoming) -> None:
        """It may be cancelled at any point."""
        self._check_role()
        context = self._context_for_hooks() if self._version.hooks.defined else None
        self._exchange.version = self._service.model_version
        seconds = self._version.settings.request_timeout
        self._instance.open_requests += 1
        try:
            with anyio.move_on_after(seconds + _MARGIN if context else math.inf) as limit:
                incoming = incoming._replace(context=context, reshape=unwrapped if self._unwraps() else None)
                await self._converse(incoming, self._lane(incoming.size))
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

    def _lane(self, size: int) -> Lane | None:
        """Where it is parsed and rendered, unless on the event loop."""
        info = self._service.info
        if self._version.hook_lane:
            return self._version.hook_lane
        is_small = size * max(_SMALL_OUTPUT, info.dimensions, len(info.labels)) <= SMALL_BODY * _SMALL_OUTPUT
        return None if is_small else self._model.lanes.for_size(size)

    async def _converse(self, incoming: Incoming, lane: Lane | None) -> None:
        reply = await self._step(lane, lambda: self._service.open({self._key: incoming}, self._wake))
        while True:
            if reply:
                headers = contexts.reply_headers(incoming.context, contexts.HOOK_BYTES) if incoming.context else {}
                await self._exchange.send(reply, headers | {"x-safeserve-model": self._service.model_version})
                if not reply.more:
                    return
            await self._news.wait()
            self._news.clear()
            reply = await self._step(lane, lambda: self._service.collect(0, self._key))

    async def _step(self, lane: Lane | None, step: Callable[[], dict[str, Reply]]) -> Reply | None:
        if lane is None:
            return step().get(self._key)
        self._on_thread = lane.submit(step)
        return (await asyncio.wrap_future(self._on_thread)).get(self._key)

    def _unwraps(self) -> bool:
        """TGI gives one prompt's tokens unnested, as it does its completion. An output_fn gets the usual shape."""
        if self._route is TOKENIZE:
            return self._version.role is Role.GENERATOR
        return bool(self._route and self._route.unwraps and not self._version.hooks.defined)

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._news.set)

    def _drop(self) -> None:
        if self._service.holds(self._key):
            self._service.drop(self._key)

    def _check_role(self) -> None:
        role, route = self._version.role, self._route
        if route and route.roles and not all_roles(role, self._service.info).intersection(route.roles):
            message = (
                f"{self._model.name} is a {role.noun}, which {route.path} is not for. Post to {role.routes} instead."
            )
            raise RequestError(Kind.NOT_SUPPORTED, message)

    def _context_for_hooks(self) -> HookContext:
        return HookContext(self._model.name, self._version.spec.folder, self._exchange.name, self._exchange.headers)
