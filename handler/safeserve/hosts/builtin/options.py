"""What the built-in server is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Options:
    models: Mapping[str, str]  # MODEL by name
    flags: Mapping[str, str]  # settings for all of them
    own_flags: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by name; they outrank those
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the settings that nobody has set
    store: Path | None = None
    model_root: Path | None = None  # of a SageMaker multi-model endpoint
    memory_limit: int | None = None
    key_digest: bytes | None = None
    loopback: bool | None = None  # whether it listens only there; None: each connection has to tell
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    access_log: bool = False
    metrics_port: int | None = None  # a second one, which has no other route
    any_path: bool = False  # its only model answers to any name, and a POST anywhere is for that model

    @property
    def single(self) -> bool:
        """Whether there is one model for the server's whole life."""
        return len(self.models) == 1 and not self.store and not self.model_root
