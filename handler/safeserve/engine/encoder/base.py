"""What a task and the engine need from an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from safeserve.checkpoint.saved_keys import CROSS
from safeserve.checkpoint.sentence import SentenceModel
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions
from safeserve.engine.encoder.activations import Activation
from safeserve.engine.encoder.pooling import Pooling
from safeserve.engine.tokens.messages import MessageTokenizer
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer


class Encoder(ABC):
    model: Any  # a torch module, in every mode but native
    config: Mapping[str, Any] = {}  # the transformers model's
    activation: Activation | None = None  # for a cross-encoder's scores, where its own library has chosen one
    warnings: list[str]
    max_tokens: int
    size: int  # of a vector
    per_token = False  # a text gives a vector for each picked token, rather than one in all

    @property
    def stock_tokenizer(self) -> Any:
        """transformers' tokenizer, if its tokens are exactly those that the model gets."""
        return None

    @abstractmethod
    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions, prompt: str = ""
    ) -> list[Encoding | RequestError]:
        """A long text is cut. One that cannot be used gets an error in its place."""


class TokenizingEncoder(Encoder):
    """safeserve tokenizes for it, and pools its states if it has a Pooling module."""

    tokenizer: Tokenizer
    pooling: Pooling | None = None
    as_messages: MessageTokenizer | None = None

    def use_tokenizer(self, tokenizer: Tokenizer, sentence: SentenceModel | None) -> None:
        self.tokenizer, self.max_tokens = tokenizer, tokenizer.bounds.max_tokens
        if sentence and sentence.chats:
            self.as_messages = MessageTokenizer(tokenizer, pairs=sentence.kind == CROSS)

    @property
    def stock_tokenizer(self) -> Any:
        return None if self.as_messages else self.tokenizer.stock

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions, prompt: str = ""
    ) -> list[Encoding | RequestError]:
        if self.as_messages:
            return self.as_messages(texts, options, prompt)
        encodings = self.tokenizer([with_prompt(text, prompt) for text in texts] if prompt else texts, options)
        if not prompt or not self.pooling or self.pooling.includes_prompt:
            return encodings
        [alone] = self.tokenizer([prompt], options)
        if isinstance(alone, RequestError):
            return encodings
        ends_with_mark = alone.ids[-1] in self.tokenizer.stock.all_special_ids
        skipped = len(alone.ids) - 1 if ends_with_mark else len(alone.ids)
        return [_without_start(each, skipped) if isinstance(each, Encoding) else each for each in encodings]


class DirectEncoder(Encoder):
    """It has no network to compile, and is run as it is."""

    layout: str
    reason: str  # why it has that layout

    @abstractmethod
    def run(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        """[1, size] for each text."""


def with_prompt(text: Text, prompt: str) -> Text:
    return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])


def _without_start(text: Encoding, skipped: int) -> Encoding | RequestError:
    if len(text.ids) <= skipped:
        message = "adds no token to the prompt, and this model pools only what follows that. Send more text."
        return RequestError(Kind.INVALID_INPUT, message, index=0)
    return text._replace(picks=range(skipped, len(text.ids)))
