"""A model's hidden states, pooled as its sentence-transformers modules say, or else one vector for each token."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.settings import Settings
from safeserve.engine.encoder.batch import Batch
from safeserve.engine.encoder.pooling import Pooling
from safeserve.engine.stock import pretrained
from safeserve.engine.stock.encoder.network import Network, NetworkEncoder, to_host


class StatesEncoder(NetworkEncoder):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if hasattr(self.model, "decoder") and hasattr(self.model, "encoder"):
            self.model = self.model if pretrained.runs_own_decoder(self.model) else self.model.get_encoder()
        modules = checkpoint.sentence.modules[1:] if checkpoint.sentence else []
        self.per_token, self.pooling = not modules, Pooling(modules) if modules else None
        token = torch.full((1, 3), self.tokenizer.bounds.vocabulary - 1)
        self.size = self.stock_vectors({"input_ids": token, "attention_mask": torch.ones_like(token)}).shape[1]

    def network(self, layout: str) -> Network:
        return Network(self.model, self.takes_types)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str = "") -> NDArray[Any]:
        states = output.flatten(0, 1)[batch.picks].float()
        return self.pooling(states, batch, _sum_by_text, to_host) if self.pooling else to_host(states)

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> NDArray[Any]:
        places = np.arange(inputs["input_ids"].shape[1])
        whole = Batch(places, places[:1], places[-1:] + 1, places)
        return self.vectors(self.model(**inputs, return_dict=True).last_hidden_state, whole)


def _sum_by_text(states: torch.Tensor, counts: NDArray[Any], shares: NDArray[Any]) -> NDArray[Any]:
    owners = torch.from_numpy(np.arange(len(counts)).repeat(counts)).to(states.device)
    weighted = states * states.new_tensor(shares)[:, None]
    return to_host(states.new_zeros(len(counts), states.shape[1]).index_add_(0, owners, weighted))
