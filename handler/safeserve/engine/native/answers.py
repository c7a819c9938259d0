"""What the stock model answered to the probe, and what else a start without torch needs to know of it.

An engine that has torch records them once. They are kept in an array file, in the cache and in archives.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeserve.cache.array_file import ArrayFile
from safeserve.checkpoint.bounds import Bounds
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.identity import Identity
from safeserve.core.jobs import Text
from safeserve.core.settings import Settings
from safeserve.engine.encoder.samples import Sample
from safeserve.models.tokenizer import Encoding
from safeserve.tasks.setfit.linear_head import Linear

FORMAT = 1


def subject(checkpoint: Checkpoint, files: Identity, settings: Settings) -> dict[str, Any]:
    """Stored answers hold only for the same values of all of these."""
    return {
        "format": FORMAT,
        "files": files.digest,
        "task": checkpoint.task,
        "max_input_tokens": settings.max_input_tokens,
    }


@dataclass(frozen=True)
class Architecture:
    """From the loaded model, since config.json may leave a value to its class's default."""

    layers: int
    heads: int
    epsilon: float
    takes_types: bool
    size: int  # of an output vector
    per_token: bool


@dataclass(frozen=True)
class Answers:
    subject: dict[str, Any]
    architecture: Architecture
    bounds: Bounds
    warnings: list[str]
    tokenizer: bytes
    about_tokenizer: dict[str, Any]
    samples: list[Sample]  # The longest is the last.
    tokenized: list[tuple[Text, list[Any]]]  # awkward texts, and what probe.trace gave for each
    head: Linear | None  # SetFit's, if it is linear
    precision: str  # what `auto` stands for
    speedup: float | None = None  # over eager, on this machine

    def as_file(self) -> ArrayFile:
        about = {name: getattr(self, name) for name in _PLAIN}
        about["architecture"], about["bounds"] = dataclasses.asdict(self.architecture), dataclasses.asdict(self.bounds)
        about["samples"] = [[text, tokens.ids, tokens.types, tokens.picks] for text, tokens, _ in self.samples]
        about["head"] = self.head and [self.head.link, self.head.classes]
        arrays = {f"vectors.{place}": each.vectors for place, each in enumerate(self.samples)}
        arrays["tokenizer"] = np.frombuffer(self.tokenizer, dtype=np.uint8)
        if self.head:
            arrays |= {"head.weight": self.head.weight, "head.bias": self.head.bias}
        return ArrayFile(about, arrays)

    @classmethod
    def from_file(cls, file: ArrayFile) -> "Answers":
        about, arrays = file.about, file.arrays
        return cls(
            **{name: about[name] for name in _PLAIN if name != "tokenized"},
            architecture=Architecture(**about["architecture"]),
            bounds=Bounds(**about["bounds"]),
            tokenizer=arrays["tokenizer"].tobytes(),
            samples=[
                Sample(_text(text), Encoding(ids, types, picks=picks), arrays[f"vectors.{place}"])
                for place, (text, ids, types, picks) in enumerate(about["samples"])
            ],
            tokenized=[(_text(text), trace) for text, trace in about["tokenized"]],
            head=about["head"] and Linear(arrays["head.weight"], arrays["head.bias"], *about["head"]),
        )


_PLAIN = ("subject", "warnings", "about_tokenizer", "tokenized", "precision", "speedup")


def _text(stored: str | list[str]) -> Text:
    return stored if isinstance(stored, str) else (stored[0], stored[1])
