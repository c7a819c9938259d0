"""A model's hidden states, pooled as its sentence-transformers modules say, or else one vector for each token."""

from collections.abc import Sequence

import torch

from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.sentence import pooling_modes
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.layouts import PACKED
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.encoders import pooling
from safeserve.encoders.network import Batch, Network, NetworkEncoder
from safeserve.models import pretrained
from safeserve.models.tokenizer import Encoding


class StatesEncoder(NetworkEncoder):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if hasattr(self.model, "decoder") and hasattr(self.model, "encoder"):
            self.model = self.model if pretrained.runs_own_decoder(self.model) else self.model.get_encoder()
        modules = checkpoint.sentence.modules[1:] if checkpoint.sentence else []
        self.per_token = not modules
        self._modes = pooling_modes(modules[0]) if modules else []
        self._pools_prompt = modules[0].config.get("include_prompt", True) if modules else True
        self._stages = pooling.load_stages(modules[1:])
        token = torch.full((1, 3), self.tokenizer.bounds.vocabulary - 1)
        self.size = self.stock_vectors({"input_ids": token, "attention_mask": torch.ones_like(token)}).shape[1]

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions, prompt: str = ""
    ) -> list[Encoding | RequestError]:
        encodings = super().tokenize(texts, options, prompt)
        if not prompt or self._pools_prompt:
            return encodings
        [alone] = self.tokenizer([prompt], options)
        if isinstance(alone, RequestError):
            return encodings
        ends_with_mark = alone.ids[-1] in self.tokenizer.stock.all_special_ids
        skipped = len(alone.ids) - 1 if ends_with_mark else len(alone.ids)
        return [_without_start(each, skipped) if isinstance(each, Encoding) else each for each in encodings]

    def network(self, layout: str) -> Network:
        return Network(self.model, layout == PACKED, self.takes_types)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str = "") -> torch.Tensor:
        states = output.flatten(0, 1)[batch.picks].float()
        return self._stages(pooling.pool(states, batch, self._modes).cpu()) if self._modes else states

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = inputs["input_ids"]
        places = torch.arange(ids.shape[1], device=ids.device)
        whole = Batch(ids, places[:1], places[-1:] + 1, places)
        return self.vectors(self.model(**inputs, return_dict=True).last_hidden_state, whole)


def _without_start(text: Encoding, skipped: int) -> Encoding | RequestError:
    if len(text.ids) <= skipped:
        message = "adds no token to the prompt, and this model pools only what follows that. Send more text."
        return RequestError(Kind.INVALID_INPUT, message, index=0)
    return text._replace(picks=range(skipped, len(text.ids)))
