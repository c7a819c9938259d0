"""transformers' sequence classifiers."""

import copy
from typing import Any

import torch
import transformers
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from safeserve.checkpoint.folder import Checkpoint
from safeserve.tasks import pretrained
from safeserve.tasks.task import Batch, Network, Scores, Task, sigmoid, softmax
from safeserve.tasks.tokenizing import Tokenizer


class _GivenStates(torch.nn.Module):
    """Stands in for the body, so that the stock head runs on states that were computed in packed rows."""

    def __init__(self, pooler: torch.nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        pooled = self.pooler(inputs_embeds) if self.pooler else None
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds, pooler_output=pooled)


class SequenceClassification(Task):
    functions = ("softmax", "sigmoid", "none")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model, tokenizer = pretrained.load(checkpoint, transformers.AutoModelForSequenceClassification)
        bounds, self.warnings = pretrained.find_bounds(self.model, tokenizer)
        self.prepare = Tokenizer(tokenizer, bounds)
        config = self.model.config
        self.labels = [str(config.id2label.get(column, f"LABEL_{column}")) for column in range(config.num_labels)]
        if config.problem_type == "regression":
            self._function = "none"
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            self._function = "sigmoid"
        else:
            self._function = "softmax"
        stand_in = _GivenStates(getattr(self.model.base_model, "pooler", None))
        self._head = copy.copy(self.model)
        self._head._modules = {**self.model._modules, self.model.base_model_prefix: stand_in}

    def network(self, packed: bool) -> Network:
        if packed:
            return Network(self.model.base_model, packed, "last_hidden_state")
        return Network(self.model, packed, "logits")

    def vectors(self, output: torch.Tensor, batch: Batch, packed: bool) -> torch.Tensor:
        if not packed:
            return output[: len(batch.starts)]
        first_states = output.flatten(0, 1)[batch.starts, None]  # [texts, 1, hidden]
        return self._head(inputs_embeds=first_states, return_dict=True).logits

    def stock_vector(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**inputs, return_dict=True).logits

    def score(self, vectors: NDArray[Any], function: str | None = None) -> Scores:
        function = function or self._function
        values = softmax(vectors) if function == "softmax" else sigmoid(vectors) if function == "sigmoid" else vectors
        return Scores(values, vectors.argmax(axis=1))
