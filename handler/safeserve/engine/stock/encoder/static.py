"""Static embeddings, such as model2vec's: the mean of one stored vector for each token."""

import itertools
from collections.abc import Sequence
from typing import Any

import tokenizers
import torch
import transformers
from numpy.typing import NDArray

from safeserve.checkpoint.bounds import Bounds
from safeserve.checkpoint.files import AGAIN, check_present
from safeserve.checkpoint.sentence import SentenceModel
from safeserve.checkpoint.vocabulary import check_sizes
from safeserve.checkpoint.weights import find_files
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Text
from safeserve.core.layouts import PACKED
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import DirectEncoder, with_prompt
from safeserve.engine.encoder.stages import Stages
from safeserve.engine.stock import state_dict
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer


class StaticEncoder(DirectEncoder):
    layout = PACKED
    reason = "it is a table of static embeddings"

    def __init__(self, sentence: SentenceModel, settings: Settings) -> None:
        folder = sentence.modules[0].folder
        table = _read_table(sentence)
        # A text without tokens gets a vector of zeros from the library. Here it gets this extra row.
        rows, empty = len(table), table.new_zeros(1, table.shape[1])
        self.model = torch.nn.EmbeddingBag.from_pretrained(torch.cat([table, empty]))
        self._stages = Stages(sentence.modules[1:])
        self.size = self._stages(empty.numpy()).shape[1]

        check_present(path := folder / "tokenizer.json")
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises bare Exceptions.
            raise FatalError(f"{path} cannot be loaded ({error}). {AGAIN}") from None
        self.warnings = check_sizes(rows, backend.get_vocab_size(with_added_tokens=False), backend.get_vocab_size())
        truncation = backend.truncation or {}
        # The work grows only with the length, so there is no limit unless someone sets one.
        limits = (truncation.get("max_length"), settings.max_input_tokens, settings.max_text_chars)
        self.max_tokens = min(filter(None, limits))
        stock = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, truncation_side=truncation.get("direction", "right")
        )
        self._tokenizer = Tokenizer(stock, Bounds(rows, 0, 0, self.max_tokens, 0), special=False, if_empty=rows)

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions, prompt: str = ""
    ) -> list[Encoding | RequestError]:
        return self._tokenizer([with_prompt(text, prompt) for text in texts], options)

    def run(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        device = self.model.weight.device
        ids = torch.tensor([token for text in texts for token in text.ids], device=device)
        starts = torch.tensor([0, *itertools.accumulate(len(text.ids) for text in texts[:-1])], device=device)
        return list(self._stages(self.model(ids, starts).cpu().float().numpy())[:, None])


def _read_table(sentence: SentenceModel) -> torch.Tensor:
    """model2vec may store fewer rows than tokens, with each token's row and weight beside them."""
    files = find_files(sentence.modules[0].folder)
    tensors = state_dict.read(files)
    if tensors.keys() == {"embedding.weight"}:
        return tensors["embedding.weight"].float()
    if "embeddings" not in tensors or tensors.keys() - {"embeddings", "mapping", "weights"}:
        raise FatalError(f"{files[0]} holds {', '.join(sorted(tensors)[:5])}, which is no table of static embeddings.")
    table = tensors["embeddings"].float()
    if "mapping" in tensors:
        table = table[tensors["mapping"].long()]
    return table * tensors["weights"].float()[:, None] if "weights" in tensors else table
