"""What a task and the engine need from an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from safeserve.core.errors import RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions
from safeserve.models.tokenizer import Encoding


class Encoder(ABC):
    model: Any  # a torch module
    warnings: list[str]
    max_tokens: int
    size: int  # of a vector
    per_token = False  # a text gives a vector for each picked token, rather than one in all

    @abstractmethod
    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions, prompt: str = ""
    ) -> list[Encoding | RequestError]:
        """A long text is cut. One that cannot be used gets an error in its place."""


class DirectEncoder(Encoder):
    """It has no network to compile, and is run as it is."""

    layout: str
    reason: str  # why it has that layout

    @abstractmethod
    def run(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        """[1, size] for each text."""


def with_prompt(text: Text, prompt: str) -> Text:
    return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])
