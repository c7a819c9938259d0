"""transformers models whose head is applied, outside the network, to just the states that are wanted."""

import copy
from typing import Any

import torch
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.layouts import PACKED, PADDED, SINGLE
from safeserve.core.settings import Settings
from safeserve.engine.encoder.batch import Batch
from safeserve.engine.stock.encoder.network import Network, NetworkEncoder, joined, to_host


class _GivenStates(torch.nn.Module):
    """Stands in for the body, so that the stock head runs on states that were computed in packed rows."""

    def __init__(self, pooler: torch.nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        pooled = self.pooler(inputs_embeds) if self.pooler else None
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds, pooler_output=pooled)


class _WithHead(NetworkEncoder):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.outputs = (
            ("start_logits", "end_logits") if checkpoint.task == task_names.QUESTION_ANSWERING else ("logits",)
        )
        self.size = self.model.config.num_labels
        stand_in = _GivenStates(getattr(self.model.base_model, "pooler", None))
        self._head = copy.copy(self.model)
        self._head._modules = {**self.model._modules, self.model.base_model_prefix: stand_in}

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] to [tokens, size]."""
        return joined(self._head(inputs_embeds=states[:, None], return_dict=True), self.outputs).flatten(1)

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> NDArray[Any]:
        return to_host(self._stock_logits(inputs))

    def _stock_logits(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return joined(self.model(**inputs, return_dict=True), self.outputs).flatten(0, -2)


class SequenceEncoder(_WithHead):
    """Logits for a whole text, or for a pair."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        # BART's own forward finds each text's last token in a way that cannot be compiled, and fails on a stray </s>.
        self._last_token_head = getattr(self.model, "classification_head", None)

    def network(self, layout: str) -> Network:
        if layout == PACKED or (layout == PADDED and self._last_token_head):
            return Network(self.model.base_model, layout == PACKED, self.takes_types)
        return Network(self.model, False, self.takes_types, self.outputs)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        if output.ndim == 2:
            return to_host(output[: len(batch.starts)])
        if self._last_token_head:
            return to_host(self._last_token_head(output.flatten(0, 1)[batch.starts + batch.counts - 1]))
        return to_host(self.head(output.flatten(0, 1)[batch.starts]))


class TokenEncoder(_WithHead):
    """Logits for each picked token."""

    per_token = True

    def network(self, layout: str) -> Network:
        if layout == SINGLE:  # the last resort, for a head that cannot be parted from its body
            return Network(self.model, False, self.takes_types, self.outputs)
        return Network(self.model.base_model, layout == PACKED, self.takes_types)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        picked = output.flatten(0, 1)[batch.picks]
        return to_host(picked if layout == SINGLE else self.head(picked))
