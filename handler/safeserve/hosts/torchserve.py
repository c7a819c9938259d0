"""One TorchServe, in a private folder, with its ports held shut until `open_ports`."""

import contextlib
import importlib.util
import io
import os
import random
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from safeserve.core.errors import StartError
from safeserve.core.lifeline import Lifeline
from safeserve.core.settings import Settings
from safeserve.hosts import manifest

INSTALL_JAVA = "sudo apt-get install -y default-jre-headless"
# The JVM only moves bytes. These keep it small, and keep its compiler and collector off the model's cores.
JVM_OPTIONS = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Xms32m -XX:+ExitOnOutOfMemoryError"

_BOOT = (
    "import sys; sys.path.insert(0, {root!r}); from safeserve.core.lifeline import hold; hold({end}); "
    "sys.path[:] = filter(None, sys.path[1:]); from ts.model_server import start; start()"
)
# The worker's standard error comes through as it is. The host's own lines for each request are left out.
LOG_CONFIG = """<Configuration status="off">
  <Appenders>
    <Console name="plain" target="SYSTEM_ERR"><PatternLayout pattern="%m%n" charset="UTF-8"/></Console>
    <Console name="host" target="SYSTEM_ERR"><PatternLayout pattern="torchserve: %m %ex{short.message}%n"/></Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="warn" additivity="false"><AppenderRef ref="plain"/></Logger>
    <Root level="error"><AppenderRef ref="host"/></Root>
  </Loggers>
</Configuration>
"""


class Address(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def local(self) -> "Address":
        """Where this machine reaches it."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))

    def why_unusable(self) -> str | None:
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(self)  # never listens, so no client can take it for the server
        except OSError as error:
            return (error.strerror or str(error)).lower()
        return None


def free_port(preferred: int | None = None) -> int:
    """Below the range that the kernel gives to clients, so that none takes it before TorchServe does."""
    candidates = [*([preferred] if preferred and preferred < 65536 else []), *random.sample(range(20000, 32000), 200)]
    return next(port for port in candidates if not Address("127.0.0.1", port).why_unusable())


def check_installed() -> None:
    if importlib.util.find_spec("ts") is None:
        raise StartError("TorchServe is not installed. Run: pip install torchserve")
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{home}/bin/java" if home else "java"):
        where = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no java on PATH"
        raise StartError(f"TorchServe needs Java 17 or later, and {where}. On Debian or Ubuntu, run: {INSTALL_JAVA}")


class TorchServe:
    def __init__(
        self, home: Path, model: Path, name: str, settings: Settings, environ: dict[str, str], ports: list[Address]
    ) -> None:
        """`ports` are for inference and for metrics."""
        self._gate = home / "gate.mar"
        os.mkfifo(self._gate)
        archive = home / "store" / "model"
        # The version makes /predictions/NAME/v1/chat/completions a route, which is where OpenAI's clients post.
        for relative, text in manifest.host_files(name, "v1", settings, continuous=True).items():
            (archive / relative).parent.mkdir(parents=True, exist_ok=True)
            (archive / relative).write_text(text)
        (archive / manifest.MODEL_FOLDER).symlink_to(model)
        (archive / "safeserve").symlink_to(manifest.PACKAGE)
        properties = {
            "inference_address": ports[0].url,
            "metrics_address": ports[1].url,
            "management_address": f"unix:{home}/management.sock",
            "grpc_inference_port": 0,
            "grpc_management_port": 0,
            "model_store": archive.parent,
            # TorchServe opens its ports once it has registered these, without waiting for their workers. Reading the
            # second, a named pipe, holds it there until the model has answered; it then finds no model, and goes on.
            "load_models": f"{name}={archive.name},file://{self._gate}",
            "allowed_urls": f"file://{self._gate}",
            "disable_token_authorization": "true",
            "disable_system_metrics": "true",
            "metrics_mode": "prometheus",
            "model_metrics_auto_detect": "true",
            "job_queue_size": 1024,
            # Room above our own limit, because the host's refusal has an empty body and ours names the cause.
            "max_request_size": min(4 * settings.max_body_bytes + 2**20, 2**31 - 1),
            "max_response_size": settings.max_reply_bytes + 2**20,
            "vmargs": JVM_OPTIONS,
        }
        (home / "config.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        (home / "log4j2.xml").write_text(LOG_CONFIG)
        self._lifeline = Lifeline()
        boot = _BOOT.format(root=str(manifest.PACKAGE.parent), end=self._lifeline.end)
        arguments = "--start --foreground --ncs --ts-config config.properties --log-config log4j2.xml"
        environ = {key: value for key, value in environ.items() if key != "TS_CONFIG_FILE"}
        self._process = subprocess.Popen(
            [sys.executable, "-c", boot, *arguments.split()],
            cwd=home,
            env=environ | {"TMPDIR": str(home), "TEMP": str(home)},  # where it keeps its pid file and sockets
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._lifeline.end],
        )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def open_ports(self) -> None:
        refused = io.BytesIO()
        with zipfile.ZipFile(refused, "w") as archive:  # An empty file would be registered as a second model.
            archive.writestr(manifest.MANIFEST, "[]")
        with (
            contextlib.suppress(OSError),  # TorchServe is not at the gate yet, or is past it.
            os.fdopen(os.open(self._gate, os.O_WRONLY | os.O_NONBLOCK), "wb") as gate,
        ):
            gate.write(refused.getvalue())

    def stop(self) -> None:
        """Ends the JVM and its workers, and through their own lifelines the engines."""
        self._lifeline.cut()
        self._process.wait()
