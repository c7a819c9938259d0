"""The built-in server's life: load, listen, keep watch, and drain."""

import asyncio
import contextlib
import resource
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import uvicorn
import uvloop

from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.hosts.address import Address
from safeserve.hosts.builtin.app import App, prepare_process
from safeserve.hosts.builtin.connection import KEEP_ALIVE, Connection, Idle
from safeserve.hosts.builtin.instance import POLL
from safeserve.hosts.builtin.keeper import Keeper
from safeserve.hosts.builtin.listener import Listener
from safeserve.hosts.builtin.models import Models
from safeserve.hosts.builtin.options import Options
from safeserve.hosts.jvm.launcher import DRAIN_SECONDS
from safeserve.service.admission import LEAST_DRAIN_SECONDS

_QUIET_SECONDS = 0.5  # without a request, after which a drain ends
_MOST_FILES = 65536


class Port(NamedTuple):
    address: Address
    certificate: str | None = None
    private_key: str | None = None


def run(options: Options, port: Port, on_open: Callable[[Models], None], on_look: Callable[[Models], None]) -> None:
    """Returns after a signal and a drain. Raises FatalError when there is nothing that it could serve."""
    for address in _addresses(options, port):
        address.check_free()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each connection is a file, and 1,024 is a usual limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
    uvloop.run(_Server(options, port).run(on_open, on_look))


def _addresses(options: Options, port: Port) -> list[Address]:
    return [port.address, *([Address(port.address.host, options.metrics_port)] if options.metrics_port else [])]


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Its own handlers would end it at once, while a load balancer still sends requests to it."""
        yield


class _Server:
    def __init__(self, options: Options, port: Port) -> None:
        self._addresses = _addresses(options, port)
        self._keeper = Keeper(options)
        self._models = self._keeper.models
        self._app = App(self._keeper, options)
        self._uvicorn = _Uvicorn(_configure(self._app, port))
        self._signals = 0

    async def run(self, on_open: Callable[[Models], None], on_look: Callable[[Models], None]) -> None:
        prepare_process()
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._on_signal)
        loading, watching = loop.create_task(self._keeper.load()), loop.create_task(self._keeper.watch(on_look))
        serving = None
        try:
            await self._wait_for_first(loading, watching)
            if not self._signals:
                serving = loop.create_task(self._uvicorn.serve(sockets=[]))
                most, tls = self._models.most_connections, self._uvicorn.config.ssl
                with contextlib.closing(Listener(self._addresses, self._make_connection, most, tls)):
                    on_open(self._models)
                    await self._wait_for_first(serving, watching)
                    await self._drain()
        finally:
            loading.cancel()
            watching.cancel()
            self._uvicorn.should_exit = True
            await self._models.close()
            if serving:
                await serving

    def _make_connection(self, idle: Idle) -> Connection:
        return Connection(self._uvicorn, idle)

    def _on_signal(self) -> None:
        self._signals += 1
        self._keeper.draining = True

    async def _wait_for_first(self, *tasks: "asyncio.Task[None]") -> None:
        """Or for a signal. Raises what that task has raised."""
        while not self._signals:
            done, _ = await asyncio.wait(tasks, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
            if done:
                done.pop().result()
                break

    async def _drain(self) -> None:
        """Serves on while requests keep coming, until new ones are refused so as to finish the rest in time."""
        log.info("stopping once open requests are answered, in %g s at most", DRAIN_SECONDS)
        began, predictions = time.monotonic(), self._app.predictions
        deadline = began + DRAIN_SECONDS - 2
        while self._signals < 2 and (now := time.monotonic()) < deadline:
            predictions.closed = now > deadline - LEAST_DRAIN_SECONDS
            for model in self._models:
                if model.instance:
                    model.instance.service.admission.stop_by(deadline)
            quiet = now - max(began, predictions.last_request_at) > _QUIET_SECONDS
            if not predictions.open_requests and (quiet or now > deadline - LEAST_DRAIN_SECONDS + _QUIET_SECONDS):
                return
            await asyncio.sleep(POLL)
        log.warning("stopping with requests still open")
        for model in self._models:
            if model.instance:
                model.instance.service.refuse_the_rest()


def _configure(app: App, port: Port) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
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
        ssl_certfile=port.certificate,
        ssl_keyfile=port.private_key,
    )
    try:
        config.load()
    except OSError as error:
        raise FatalError(
            f"--ssl-certfile and --ssl-keyfile must be a certificate and its key, as PEM: {error}."
        ) from None
    return config
