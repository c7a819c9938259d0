"""Where a server listens."""

import contextlib
import os
import random
import re
import socket
from typing import NamedTuple

import psutil

from safeserve.core.errors import FatalError

LOOPBACK = "127.0.0.1"
_LOOPBACK_BROADCAST = "127.255.255.255"


class Address(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host.startswith(("127.", "localhost", "::1"))

    @property
    def local(self) -> "Address":
        """Where this machine reaches it."""
        return self._replace(host={"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host))

    def why_unusable(self) -> str | None:
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(self)  # never listens, so no client can take it for the server
        except OSError as error:
            return (error.strerror or str(error)).lower()
        return None

    def check_free(self) -> None:
        if not (problem := self.why_unusable()):
            return
        holder = self.holder()
        message = f"Cannot listen on {self.url}: {problem}{f' by {holder}' if holder else ''}."
        message += " Choose another address or port."
        if holder and "safeserve" in holder:
            message += " On TorchServe it also takes the port two above its own, unless given --metrics-port."
        raise FatalError(message)

    def holder(self) -> str | None:
        """The process that listens on this port, if we may know."""
        with contextlib.suppress(psutil.Error):
            for each in psutil.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and each.laddr.port == self.port and each.pid:
                    process = psutil.Process(each.pid)
                    for member in (process, *process.parents()):
                        if re.search(r"\bsafeserve serve\b", " ".join(member.cmdline()[:4])):
                            return f"another safeserve (pid {member.pid})"
                    return f"{process.name()} (pid {process.pid})"
        return None


def unreachable_host() -> str:
    """For a listener that cannot be turned off. TCP can listen on a broadcast address, but not connect to one."""
    return LOOPBACK if Address(_LOOPBACK_BROADCAST, 0).why_unusable() else _LOOPBACK_BROADCAST


def free_port(preferred: int | None = None) -> int:
    """Below the range that the kernel gives to clients, so that none takes it first. MMS refuses a higher one, too."""
    if safe := re.fullmatch(r"(\d+)-(\d+)", os.environ.get("SAGEMAKER_SAFE_PORT_RANGE", "")):
        ports, preferred = range(int(safe[1]), int(safe[2]) + 1), None  # A pipeline's containers share their network.
    else:
        ports = range(20000, 32000)
    drawn = random.SystemRandom().sample(ports, min(200, len(ports)))  # Training seeds the shared generator.
    candidates = [*([preferred] if preferred and preferred < 65536 else []), *drawn]
    return next(port for port in candidates if not Address(LOOPBACK, port).why_unusable())
