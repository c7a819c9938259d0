"""The hot path of an encoder: windows of tokens in, and each one's vectors out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from safeserve.engine.cpu import Cpu
from safeserve.engine.encoder.base import TokenizingEncoder
from safeserve.engine.encoder.batch import Batch, lay_out
from safeserve.engine.encoder.packing import Arrangement, Packer, Shape
from safeserve.engine.modes import Mode
from safeserve.engine.tasks.base import Task
from safeserve.engine.tokens.tokenizer import Encoding

Vectors = list[NDArray[np.float32]]  # for each text, [1, size] or [picks, size]


class EncoderRunner(Protocol):
    @property
    def task(self) -> Task[Any]: ...
    @property
    def device(self) -> Cpu: ...
    @property
    def mode(self) -> Mode: ...
    @property
    def budget(self) -> int: ...  # of tokens in a step
    def __call__(self, texts: list[Encoding]) -> Vectors: ...


@dataclass(frozen=True)
class PackingRunner(ABC):
    """It lays a step's texts out in rows, as torch needs them."""

    task: Task[Any]
    encoder: TokenizingEncoder
    device: Cpu
    packer: Packer
    mode: Mode

    @property
    def budget(self) -> int:
        return self.packer.budget

    @abstractmethod
    def __call__(self, texts: list[Encoding]) -> Vectors: ...

    @abstractmethod
    def run(self, texts: list[Encoding], arrangement: Arrangement) -> Vectors:
        """One forward pass. The vectors come in the arrangement's order."""

    def arrange(self, texts: list[Encoding]) -> Iterator[Arrangement]:
        """A text that is longer than any in the probe gets a pass of its own."""
        shared = []
        for place, text in enumerate(texts):
            if len(text.ids) > self.packer.max_tokens:
                yield Arrangement([[place]], Shape(1, len(text.ids)))
            else:
                shared.append(place)
        for rows, shape in self.packer.arrange([len(texts[place].ids) for place in shared]) if shared else ():
            yield Arrangement([[shared[index] for index in row] for row in rows], shape)

    def lay_out(self, texts: list[Encoding], arrangement: Arrangement) -> Batch:
        members = [[texts[index] for index in row] for row in arrangement.rows]
        return lay_out(members, *arrangement.shape, self.encoder.tokenizer.bounds)
