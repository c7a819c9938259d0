"""A transformers model whose head is applied, outside the network, to just the states that are wanted."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Prediction, Text
from safeserve.core.layouts import PACKED, SINGLE
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.models import pretrained
from safeserve.models.tokenizer import Tokenizer
from safeserve.tasks.base import Batch, InputT, Network, Task, joined


class _GivenStates(torch.nn.Module):
    """Stands in for the body, so that the stock head runs on states that were computed in packed rows."""

    def __init__(self, pooler: torch.nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        pooled = self.pooler(inputs_embeds) if self.pooler else None
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds, pooler_output=pooled)


class TransformersTask(Task[InputT]):
    outputs: tuple[str, ...] = ("logits",)

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.model, tokenizer, self.warnings = pretrained.load(checkpoint)
        self.tokenizer = Tokenizer(tokenizer, pretrained.find_bounds(self.model, tokenizer, self.warnings))
        self.labels = checkpoint.labels or ()
        self.most_windows = settings.max_windows
        stand_in = _GivenStates(getattr(self.model.base_model, "pooler", None))
        self._head = copy.copy(self.model)
        self._head._modules = {**self.model._modules, self.model.base_model_prefix: stand_in}

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] to [tokens, size]."""
        return joined(self._head(inputs_embeds=states[:, None], return_dict=True), self.outputs).flatten(1)

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return joined(self.model(**inputs, return_dict=True), self.outputs).flatten(0, -2)


class PerTokenTask(TransformersTask[InputT]):
    """Its answers point into the text, so each input is tokenized on its own, with offsets."""

    per_token = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if not self.tokenizer.stock.is_fast:
            raise FatalError(f"{checkpoint.task} needs a fast tokenizer, for its offsets. Save a tokenizer.json.")

    def network(self, layout: str) -> Network:
        if layout == SINGLE:  # the last resort, for a head that cannot be parted from its body
            return Network(self.model, False, self.outputs)
        return Network(self.model.base_model, layout == PACKED)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> torch.Tensor:
        picked = output.flatten(0, 1)[batch.picks]
        return picked if layout == SINGLE else self.head(picked)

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
