"""The built-in server's life: load, listen, keep watch, and drain."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import uvicorn
import uvloop

from safeserve.builtin.app import App
from safeserve.builtin.connection import KEEP_ALIVE, Connection
from safeserve.builtin.instance import POLL
from safeserve.builtin.memory import Memory
from safeserve.builtin.models import Models
from safeserve.builtin.store import Store
from safeserve.builtin.version import Origin, server_settings
from safeserve.core import machine
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.launcher.address import Address
from safeserve.launcher.launcher import DRAIN_SECONDS

_LOOK_EVERY = 0.5  # at the store, the memory and the models' health
_QUIET_SECONDS = 0.5  # without a request, after which a drain ends
_SHARE_OF_THE_MEMORY = 0.8  # the default limit, of what is free at the start
_MOST_FILES = 65536


@dataclass(frozen=True)
class Options:
    models: dict[str, str]  # MODEL by name
    flags: Mapping[str, str]  # settings for all of them
    address: Address
    store: Path | None = None
    model_root: Path | None = None  # of a SageMaker multi-model endpoint
    memory_limit: int | None = None
    key: str | None = None
    certificate: str | None = None
    private_key: str | None = None


def run(options: Options, on_open: Callable[[Models], None], on_look: Callable[[Models], None]) -> None:
    """Returns after a signal and a drain. Raises FatalError when there is nothing that it could serve."""
    options.address.check_free()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each connection is a file, and 1,024 is a usual limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
    sys.setswitchinterval(0.001)  # how long a thread that parses a large body may keep the event loop waiting
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It would quote bodies.
    uvloop.run(_Server(options, on_open, on_look).run())


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Its own handlers would close the port at once, while a load balancer still sends requests to it."""
        yield


class _Server:
    def __init__(self, options: Options, on_open: Callable[[Models], None], on_look: Callable[[Models], None]) -> None:
        self._options, self._on_open, self._on_look = options, on_open, on_look
        limit = options.memory_limit or int(_SHARE_OF_THE_MEMORY * machine.free_memory())
        single = len(options.models) == 1 and not options.store and not options.model_root
        self._models = Models(options.flags, Memory(limit, evicts=not options.model_root), single)
        self._named = [self._models.add(name, Origin(model)) for name, model in options.models.items()]
        self._store = Store(options.store, self._models) if options.store else None
        self._app = App(self._models, server_settings(options.flags), options.key, options.model_root)
        self._uvicorn = _Uvicorn(_configure(self._app, options))
        self._signals = 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(256))  # Each model that is loading keeps a thread waiting.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._on_signal)
        if self._store:
            await self._store.look()
        loading, watching, listening = loop.create_task(self._load()), loop.create_task(self._watch()), None
        try:
            await self._wait_for_first(loading, watching)
            if not self._signals:
                listening = loop.create_task(self._uvicorn.serve([_listen(self._options.address)]))
                self._on_open(self._models)
                await self._wait_for_first(listening, watching)
                await self._drain()
        finally:
            loading.cancel()
            watching.cancel()
            self._uvicorn.should_exit = True
            await self._models.close()
            if listening:
                await listening

    def _on_signal(self) -> None:
        self._signals += 1
        self._app.draining = True

    async def _wait_for_first(self, *tasks: "asyncio.Task[None]") -> None:
        """Or for a signal. Raises what that task has raised."""
        while not self._signals:
            done, _ = await asyncio.wait(tasks, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
            if done:
                done.pop().result()
                break

    async def _load(self) -> None:
        """The models of the command line, so that the port opens once they have answered. Of a store, one."""
        await asyncio.gather(*(model.load() for model in self._named))
        for model in self._models:
            if not any(each.version for each in self._models):
                await asyncio.wait([model.load()])  # The model may leave the store meanwhile.
        if not self._store and not self._options.model_root and not any(model.version for model in self._named):
            raise FatalError(self._named[0].error if self._models.single else "None of the models can serve.")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            for model in self._models:
                model.look_for_failure()
            self._on_look(self._models)
            if self._models.single and self._uvicorn.started and (error := self._named[0].error):
                await asyncio.sleep(_QUIET_SECONDS)  # for the replies that say so
                raise FatalError(error)
            if self._store and not self._app.draining:
                await self._store.look()
            if self._uvicorn.started and not self._options.model_root:
                self._keep_one_proven()
            await self._models.memory.measure()

    def _keep_one_proven(self) -> None:
        """While the ping fails, no request comes that would load a model, or try a failed one again."""
        models = list(self._models)
        if models and not any(model.can_serve or model.loading or model.instance for model in models):
            oldest = min(models, key=lambda model: model.failed_at)
            oldest.reload()
            oldest.load()

    async def _drain(self) -> None:
        """Serves on while requests keep coming, until new ones are refused so as to finish the rest in time."""
        log.info("stopping once open requests are answered, in %g s at most", DRAIN_SECONDS)
        began, predictions = time.monotonic(), self._app.predictions
        predictions.bodies.stop_by(deadline := began + DRAIN_SECONDS - 2)
        while self._signals < 2 and (now := time.monotonic()) < deadline:
            for model in self._models:
                if model.instance:
                    model.instance.service.admission.stop_by(deadline)
            quiet = now - max(began, predictions.last_request_at) > _QUIET_SECONDS
            if not predictions.open_requests and (quiet or predictions.bodies.drained(now)):
                return
            await asyncio.sleep(POLL)
        log.warning("stopping with requests still open")
        for model in self._models:
            if model.instance:
                model.instance.service.refuse_the_rest()


def _configure(app: App, options: Options) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=1,
        ssl_certfile=options.certificate,
        ssl_keyfile=options.private_key,
    )
    try:
        config.load()
    except OSError as error:
        raise FatalError(
            f"--ssl-certfile and --ssl-keyfile must be a certificate and its key, as PEM: {error}."
        ) from None
    return config


def _listen(address: Address) -> socket.socket:
    both = address.host == "::" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
