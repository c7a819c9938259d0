"""One TorchServe or MMS, in a private folder, with its ports held shut until `open_ports`.

Both open their ports once they have registered the models in load_models, without waiting for any worker. So we list a
second model, with a named pipe for its archive or its manifest. Reading it holds the host there until our model has
answered; the host then finds no model in it, and goes on.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from typing import Any, ClassVar

from safeserve.checkpoint import archive
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import extras, machine
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.hosts.address import Address, unreachable_host
from safeserve.hosts.jvm import manifest
from safeserve.ipc.lifeline import Lifeline
from safeserve.service import snapshot

INSTALL_JAVA = "sudo apt-get install -y default-jre-headless"
# The JVM only moves bytes. These keep it small, and keep its compiler and collector off the model's cores.
JVM_OPTIONS = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Xms32m"
# TorchServe cannot bound its queue in bytes, but it answers 507 to a body that its heap has no room for. So the heap
# is the bound. These options keep all the other buffers out of it: they grow in place, and are freed at once.
_NETTY_OPTIONS = (
    "-Dio.netty.allocator.type=unpooled -Dio.netty.maxDirectMemory=1099511627776 "
    "-Dio.netty.tryReflectionSetAccessible=true --add-opens=java.base/java.nio=ALL-UNNAMED"
)
_LEAST_HEAP, _MOST_HEAP = 256 * 2**20, 1536 * 2**20  # A batch must stay below the 2 GiB that a buffer can hold.
_HEAP_SHARE = 8  # of the free memory. A body is also copied into the batch, and into the worker.
_CHATTER = re.compile(r"Warning: \w+ is using|Model server started|WARNING: sun\.reflect|nvidia-smi not available")

_BOOT = (
    "import sys; sys.path.insert(0, {root!r}); from safeserve.ipc.lifeline import hold; hold({end}); "
    "sys.path[:] = filter(None, sys.path[1:]); from {module}.model_server import start; start()"
)
# The worker's standard error comes through as it is. The host's own lines for each request are left out.
LOG_CONFIG = """<Configuration status="off">
  <Appenders>
    <Console name="plain" target="SYSTEM_ERR">
      <RegexFilter regex=".*IOStreams.*" onMatch="DENY" onMismatch="NEUTRAL"/>
      <PatternLayout pattern="%m%n" charset="UTF-8"/>
    </Console>
    <Console name="host" target="SYSTEM_ERR"><PatternLayout pattern="host: %m %ex{short.message}%n"/></Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="warn" additivity="false"><AppenderRef ref="plain"/></Logger>
    <Logger name="com.amazonaws.ml.mms.wlm.WorkerLifeCycle" level="warn" additivity="false">
      <AppenderRef ref="plain"/>
    </Logger>
    <Root level="error"><AppenderRef ref="host"/></Root>
  </Loggers>
</Configuration>
"""


def _heap_bytes(settings: Settings) -> int:
    share = min(max(machine.free_memory() / _HEAP_SHARE, _LEAST_HEAP), _MOST_HEAP)
    return int(max(share, 4 * settings.max_reply_bytes, 8 * settings.max_body_bytes))


class Server:
    title: ClassVar[str]
    module: ClassVar[str]
    extra: ClassVar[str]
    options: ClassVar[str]
    gate: ClassVar[str]
    jvm_options: ClassVar[str] = ""

    def __init__(
        self,
        home: Path,
        model: Checkpoint,
        copy_model: bool,
        name: str,
        settings: Settings,
        environ: dict[str, str],
        ports: list[Address],
    ) -> None:
        """`ports` are for inference and for metrics."""
        folder, self._gate = home / "store" / "model", home / self.gate
        self._gate.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(self._gate)
        # The version makes /predictions/NAME/v1/chat/completions a route, which is where OpenAI's clients post.
        for relative, text in manifest.host_files(name, "v1", settings, continuous=True).items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_text(text)
        self.model_root = folder / manifest.MODEL_FOLDER
        snapshot.place(model, self.model_root, folder / "code", copy_model)
        (folder / "safeserve").symlink_to(archive.PACKAGE)
        properties = {
            "inference_address": ports[0].url,
            "management_address": f"unix:{home}/management.sock",
            "model_store": folder.parent,
            "load_models": f"{name}={folder.name},{self._gate_url()}",
            "job_queue_size": 1024,
            # Room above our own limit, because the host's refusal has an empty body and ours names the cause.
            "max_request_size": min(4 * settings.max_body_bytes + 2**20, 2**31 - 1),
            "max_response_size": settings.max_reply_bytes + 2**20,
            "vmargs": f"{JVM_OPTIONS} -Xmx{_heap_bytes(settings) // 2**20}m {self.jvm_options}",
        } | self._own_properties(settings, ports)
        (home / "config.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        (home / "log4j2.xml").write_text(LOG_CONFIG)
        self._lifeline = Lifeline()
        boot = _BOOT.format(root=str(archive.PACKAGE.parent), end=self._lifeline.end, module=self.module)
        arguments = f"--start --foreground --log-config log4j2.xml {self.options} config.properties"
        environ = {key: value for key, value in environ.items() if key not in ("TS_CONFIG_FILE", "MMS_CONFIG_FILE")}
        self._process = subprocess.Popen(
            [sys.executable, "-c", boot, *arguments.split()],
            cwd=home,
            env=environ | {"TMPDIR": str(home), "TEMP": str(home)},  # where it keeps its pid file and sockets
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[self._lifeline.end],
        )
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def _relay_output(self) -> None:
        """The JVM says on its standard output why it cannot start, or has crashed."""
        assert self._process.stdout
        with self._process.stdout as output:
            for line in (each.decode(errors="replace").strip() for each in output):
                if line and not _CHATTER.match(line):
                    log.warning("%s says: %s", self.title, line)

    def _own_properties(self, settings: Settings, ports: list[Address]) -> dict[str, Any]:
        raise NotImplementedError

    def _gate_url(self) -> str:
        return "gate"

    def _no_model(self) -> bytes:
        return b"[]"

    @classmethod
    def check_installed(cls) -> None:
        modules = [cls.module, "torch"] if cls.module == "ts" else [cls.module]  # TorchServe's worker imports it.
        extras.require(cls.extra, f"{cls.title} cannot be started", *modules)
        home = os.environ.get("JAVA_HOME")
        if not shutil.which(f"{home}/bin/java" if home else "java"):
            where = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no java on PATH"
            raise FatalError(
                f"{cls.title} needs Java 17, and {where}. The built-in server needs none. "
                f"Or on Debian or Ubuntu, run: {INSTALL_JAVA}"
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def open_ports(self) -> None:
        with (
            contextlib.suppress(OSError),  # The host is not at the gate yet, or is past it.
            os.fdopen(os.open(self._gate, os.O_WRONLY | os.O_NONBLOCK), "wb") as gate,
        ):
            gate.write(self._no_model())

    def stop(self) -> None:
        """Ends the JVM and its workers, and through their own lifelines the engines."""
        self._lifeline.cut()
        self._process.wait()
        self._relay.join(1)


class TorchServe(Server):
    title, module, extra, options = "TorchServe", "ts", "torchserve", "--ncs --ts-config"
    gate = "gate.mar"
    jvm_options = _NETTY_OPTIONS

    def _gate_url(self) -> str:
        return f"file://{self._gate}"

    def _no_model(self) -> bytes:
        refused = io.BytesIO()
        with zipfile.ZipFile(refused, "w") as zipped:  # An empty file would be registered as a second model.
            zipped.writestr(archive.MANIFEST, super()._no_model())
        return refused.getvalue()

    def _own_properties(self, settings: Settings, ports: list[Address]) -> dict[str, Any]:
        return {
            "allowed_urls": self._gate_url(),
            "metrics_address": ports[1].url,
            **{f"grpc_{api}_port": 0 for api in ("inference", "management")},
            **{f"grpc_{api}_address": unreachable_host() for api in ("inference", "management")},
            "prefer_direct_buffer": "true",
            "disable_token_authorization": "true",
            "disable_system_metrics": "true",
            "metrics_mode": "prometheus",
            "model_metrics_auto_detect": "true",
        }


class Mms(Server):
    title, module, extra, options = "MMS", "mms", "mms", "--mms-config"
    gate = f"store/gate/{archive.MANIFEST}"

    def _own_properties(self, settings: Settings, ports: list[Address]) -> dict[str, Any]:
        longest = max(manifest.response_timeout(settings), settings.start_timeout / 0.9)
        return {
            "default_workers_per_model": settings.workers,
            "default_response_timeout_seconds": round(longest),  # It limits the start too.
            "metric_time_interval": 86400,
        }


SERVERS: dict[str, type[Server]] = {"torchserve": TorchServe, "mms": Mms}
