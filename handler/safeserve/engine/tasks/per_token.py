"""A task whose answers point into the text, so that each input is tokenized on its own, with offsets."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Prediction, Text
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder, TokenizingEncoder
from safeserve.engine.tasks.base import InputT, Task


class PerTokenTask(Task[InputT]):
    def __init__(self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder) -> None:
        assert isinstance(encoder, TokenizingEncoder)
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        self.labels = checkpoint.labels or ()
        self.most_windows = settings.max_windows
        if not self.tokenizer.stock.is_fast:
            raise FatalError(f"{checkpoint.task} needs a fast tokenizer, for its offsets. Save a tokenizer.json.")

    def tokenize(self, texts: Sequence[Text], options: EncoderOptions) -> list[InputT | RequestError]:
        inputs: list[InputT | RequestError] = []
        for text in texts:
            try:
                inputs.append(self.tokenize_one(text, options))
            except RequestError as error:
                inputs.append(error.with_traceback(None))
        return inputs

    def finish(self, inputs: list[InputT], vectors: list[list[NDArray[Any]]]) -> list[Prediction]:
        return [self.predict(tokenized, logits) for tokenized, logits in zip(inputs, vectors, strict=True)]

    @abstractmethod
    def tokenize_one(self, text: Text, options: EncoderOptions) -> InputT: ...

    @abstractmethod
    def predict(self, tokenized: InputT, logits: list[NDArray[Any]]) -> Prediction: ...
