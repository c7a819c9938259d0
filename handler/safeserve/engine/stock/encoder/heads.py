"""transformers models whose head is applied, outside the network, to just the states that are wanted."""

import copy
from typing import Any

import torch
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.core.layouts import PADDED, SINGLE
from safeserve.core.settings import Settings
from safeserve.engine.encoder.batch import Batch
from safeserve.engine.stock.encoder.network import Network, NetworkEncoder, joined, to_host


class _GivenStates(torch.nn.Module):
    """Stands in for the body, so that the stock head runs on only the states that are wanted."""

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds)


class _WithHead(NetworkEncoder):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.outputs = (
            ("start_logits", "end_logits") if checkpoint.task == task_names.QUESTION_ANSWERING else ("logits",)
        )
        fills_masks = checkpoint.task == task_names.FILL_MASK
        self.size = self.tokenizer.bounds.vocabulary if fills_masks else self.model.config.num_labels

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> NDArray[Any]:
        return to_host(joined(self.model(**inputs, return_dict=True), self.outputs).flatten(0, -2))


class SequenceEncoder(_WithHead):
    """Logits for a whole text, or for a pair."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        # BART's own forward finds each text's last token in a way that cannot be compiled, and fails on a stray </s>.
        self._last_token_head = getattr(self.model, "classification_head", None)

    def network(self, layout: str) -> Network:
        if layout == PADDED and self._last_token_head:
            return Network(self.model.base_model, self.takes_types)
        return Network(self.model, self.takes_types, self.outputs)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        if layout == PADDED and self._last_token_head:
            return to_host(self._last_token_head(_last_states(output, batch)))
        return to_host(output[: len(batch.starts)])


class LogitScoreEncoder(NetworkEncoder):
    """A language model that reranks. Its score is the logit that it would say yes next, less that of no."""

    size = 1

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        assert checkpoint.scored_tokens
        self._head = self.model.lm_head  # An exported mode lets go of the model.
        self._scored = [each for each in checkpoint.scored_tokens if each is not None]
        if not all(0 <= each < self.tokenizer.bounds.vocabulary for each in self._scored):
            raise FatalError(f"{checkpoint.root} scores the tokens {self._scored}, which its model does not have.")

    def network(self, layout: str) -> Network:
        return Network(self.model.base_model, self.takes_types)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        return self._score(_last_states(output, batch) @ self._head.weight[self._scored].T)

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> NDArray[Any]:
        return self._score(self._head(self.model.base_model(**inputs)[0][:, -1])[:, self._scored])

    def _score(self, logits: torch.Tensor) -> NDArray[Any]:
        found = to_host(logits)
        return found[:, :1] - found[:, 1:].sum(axis=1, keepdims=True)


def _last_states(output: torch.Tensor, batch: Batch) -> torch.Tensor:
    return output.flatten(0, 1)[batch.starts + batch.counts - 1]


class TokenEncoder(_WithHead):
    """Logits for each picked token."""

    per_token = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self._head = copy.copy(self.model)
        self._head._modules = {**self.model._modules, self.model.base_model_prefix: _GivenStates()}

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] to [tokens, size]."""
        return joined(self._head(inputs_embeds=states[:, None], return_dict=True), self.outputs).flatten(1)

    def network(self, layout: str) -> Network:
        if layout == SINGLE:  # the last resort, for a head that cannot be parted from its body
            return Network(self.model, self.takes_types, self.outputs)
        return Network(self.model.base_model, self.takes_types)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        picked = output.flatten(0, 1)[batch.picks]
        return to_host(picked if layout == SINGLE else self.head(picked))
