"""Real servers on loopback, and clients for them. The tests use these too."""

import contextlib
import csv
import http.client
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from safeserve.hosts.address import LOOPBACK, Address
from safeserve.hosts.jvm.command import JVM_OPTIONS, LOG_CONFIG

_PORT_OFFSETS = itertools.cycle(random.SystemRandom().sample(range(0, 1_000, 4), 250))
BIN = Path(sys.executable).parent


class Response(NamedTuple):
    status: int  # 0: no reply
    body: bytes
    content_type: str = ""

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    def __init__(self, port: int, timeout: float = 120) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)

    def send(self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> Response:
        try:
            self._connection.request(method, path, body, dict(headers))
            reply = self._connection.getresponse()
            return Response(reply.status, reply.read(), reply.getheader("content-type", ""))
        except (OSError, http.client.HTTPException) as error:
            self.close()
            return Response(0, repr(error).encode())

    def post(self, value: Any, path: str = "/invocations", headers: Mapping[str, str] = {}) -> Response:
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        return self.send("POST", path, body, {"Content-Type": "application/json", **headers})

    def close(self) -> None:
        self._connection.close()


def events(port: int, body: dict[str, Any], path: str = "/invocations") -> Iterator[Any]:
    """Asks for a stream, and yields each event as it comes. Closing this closes the connection."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": True}), {"Content-Type": "application/json"})
        with connection.getresponse() as reply:
            if reply.getheader("content-type") != "text/event-stream":
                raise RuntimeError(f"not a stream: {reply.status} {reply.read()!r}")
            yield from (json.loads(line.removeprefix(b"data:")) for line in reply if line.strip())


def wait_for(condition: Callable[[], Any], seconds: float, what: str) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def free_port() -> int:
    """A server binds its port only once its model has loaded, so each worker of pytest has its own range.

    These lie below the ports that safeserve and Ray pick, and leave room for the metrics port two above. They
    stop short of 5,060, which browsers refuse.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw"))
    ports = (2_000 + 1_000 * (worker % 3) + offset for offset in _PORT_OFFSETS)
    return next(port for port in ports if not Address(LOOPBACK, port).why_unusable())


class Server:
    """A foreground command that listens on `port`, with its output in `home`/log."""

    def __init__(self, command: Sequence[Any], port: int, home: Path, env: Mapping[str, str] = {}) -> None:
        self.port, self.home = port, home
        home.mkdir(parents=True, exist_ok=True)
        with (home / "log").open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=home, env={**os.environ, **env}
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        family = self.family()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.send_signal(signal.SIGKILL)
        self.process.wait()

    @property
    def log(self) -> str:
        return (self.home / "log").read_text(errors="replace")

    def family(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.Error:
            return []

    def find(self, word: str) -> psutil.Process | None:
        """The live process with this name, or with this word in its script's name."""
        for member in self.family():
            with contextlib.suppress(psutil.Error):
                named = member.name() == word or any(word in part for part in member.cmdline()[1:2])
                if named and member.status() != psutil.STATUS_ZOMBIE:
                    return member
        return None

    def get(self, path: str, headers: Mapping[str, str] = {}) -> Response:
        with contextlib.closing(Client(self.port)) as client:
            return client.send("GET", path, headers=headers)

    def post(self, value: Any, path: str = "/invocations", headers: Mapping[str, str] = {}) -> Response:
        with contextlib.closing(Client(self.port)) as client:
            return client.post(value, path, headers)

    def status(self) -> dict[str, Any]:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log[-3000:]}")
        reply = self.post({"safeserve": "status"})
        return reply.json() if reply.status == 200 else {}

    def wait(self, seconds: float | None = None, **wanted: Any) -> dict[str, Any]:
        """Until the status has these values, or with none, until there is a status."""

        def matching() -> dict[str, Any] | None:
            status = self.status()
            if status and all(status[name] == value for name, value in wanted.items()):
                return status
            time.sleep(0.15)
            return None

        try:
            return wait_for(matching, seconds or (600 if wanted else 150), str(wanted))
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log[-3000:]}") from None

    def memory(self) -> tuple[float, float]:
        """Megabytes: resident, without the fork server; and proportional, which counts a shared page once, with it."""
        resident = proportional = 0.0
        for member in self.family():
            with contextlib.suppress(psutil.Error):
                usage = member.memory_full_info()
                if member.name() != "safeserve-fork":
                    resident += usage.rss / 1e6
                proportional += usage.pss / 1e6
        return resident, proportional


def safeserve(model: Path | str, home: Path, *flags: Any, env: Mapping[str, str] = {}) -> Server:
    """On TorchServe, unless the flags ask for another server."""
    port, env = free_port(), {"SAFESERVE_SERVER": "torchserve", **env}
    return Server([BIN / "safeserve", "serve", model, "--port", port, *flags], port, home, env)


def port_properties(port: int) -> str:
    return (
        f"inference_address=http://127.0.0.1:{port}\nmanagement_address=http://127.0.0.1:{free_port()}\n"
        f"metrics_address=http://127.0.0.1:{free_port()}\ngrpc_inference_port=0\ngrpc_management_port=0\n"
    )


def plain_setfit(
    model: Path, home: Path, threads: int, batch: int, delay_ms: int, env: Mapping[str, str] = {}
) -> Server:
    """The handler that people write, with the same JVM options and quiet logging that safeserve gives TorchServe."""
    archive, port = home / "store" / "plain", free_port()
    (archive / "MAR-INF").mkdir(parents=True)
    described = {"modelName": "plain", "modelVersion": "1", "handler": "plain_handler:handle", "configFile": "m.yaml"}
    (archive / "MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": described}))
    config = {"minWorkers": 1, "maxWorkers": 1, "batchSize": batch, "maxBatchDelay": delay_ms, "threads": threads}
    (archive / "m.yaml").write_text(json.dumps(config | {"model": str(model.resolve()), "responseTimeout": 20}))
    (archive / "plain_handler.py").symlink_to(Path(__file__).with_name("plain_handler.py"))
    (home / "config.properties").write_text(
        port_properties(port) + f"disable_system_metrics=true\nvmargs={JVM_OPTIONS}"
    )
    (home / "log4j2.xml").write_text(LOG_CONFIG)
    arguments = "--start --foreground --ncs --disable-token-auth --model-store store --models plain"
    command = [BIN / "torchserve", *arguments.split(), "--ts-config", "config.properties", "--log-config", "log4j2.xml"]
    return Server(command, port, home, {"TMPDIR": str(home), "TEMP": str(home), "OPENBLAS_NUM_THREADS": "1", **env})


class Call(NamedTuple):
    text: str
    started: float
    ended: float
    response: Response


@contextlib.contextmanager
def load(
    port: int,
    clients: int,
    texts: Sequence[str],
    most_seconds: float = 3600,
    path: str = "/invocations",
    key: str = "inputs",
) -> Iterator[list[Call]]:
    """Closed-loop clients, one text a request, for as long as the block runs."""
    calls: list[Call] = []
    stop, deadline = threading.Event(), time.monotonic() + most_seconds

    def run(place: int) -> None:
        with contextlib.closing(Client(port)) as client:
            while not stop.is_set() and (started := time.monotonic()) < deadline:
                text = texts[place % len(texts)]
                response = client.post({key: text}, path)
                calls.append(Call(text, started, time.monotonic(), response))
                place += clients
                if response.status != 200:
                    time.sleep(0.05)

    threads = [threading.Thread(target=run, args=(place,), daemon=True) for place in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield calls
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def read_rows(path: Path) -> list[dict[str, str]]:
    """A CSV with a `text` column, or any other file as one text to a line."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return [{"text": line.strip()} for line in file if line.strip()]
