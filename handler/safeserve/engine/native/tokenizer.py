"""As much of transformers' fast tokenizer as the tasks use, on the tokenizers library alone."""

import json
from typing import Any

import tokenizers

from safeserve.models import tokenizer_json

# What transformers' clean_up_tokenization_spaces does, in its order.
_CLEAN_UPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_COPIED = ("truncation_side", "all_special_ids", "unk_token_id", "cls_token_id", "mask_token_id")


def describe(stock: Any) -> tuple[bytes, dict[str, Any]]:
    """The arguments of a PlainTokenizer that does what this one of transformers' does."""
    if not stock.is_fast:
        raise NotImplementedError("native needs a fast tokenizer, and this model's is written in Python")
    backend, spaced = stock.backend_tokenizer, stock("it ' s so . do n't , a ?", verbose=False)["input_ids"]
    about = {name: getattr(stock, name) for name in _COPIED} | {
        "all_special_ids": sorted(stock.all_special_ids),
        "gives_types": "token_type_ids" in stock("a"),
        "splits_special_tokens": bool(getattr(backend, "encode_special_tokens", False)),
        "cleans_up": stock.decode(spaced) != backend.decode(spaced, skip_special_tokens=False),
    }
    return backend.to_str().encode(), about


class _Encoded(dict[str, Any]):
    encodings: list[Any]


class PlainTokenizer:
    is_fast = True
    backend_tokenizer: Any
    truncation_side: str

    def __init__(self, saved: bytes, about: dict[str, Any]) -> None:
        if tokenizer_json.OLD:
            tokenizer_json.suit_installed_version(described := json.loads(saved))
            saved = json.dumps(described).encode()
        self.backend_tokenizer = backend = tokenizers.Tokenizer.from_buffer(saved)
        backend.no_padding()
        backend.no_truncation()
        if about["splits_special_tokens"]:
            backend.encode_special_tokens = True
        self._about = about
        vars(self).update({name: about[name] for name in _COPIED})

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(
        self,
        texts: str | list[str],
        seconds: list[str] | None = None,
        *,
        add_special_tokens: bool = True,
        return_attention_mask: bool = False,
        verbose: bool = False,
    ) -> _Encoded:
        """It never cuts, never gives a mask, and never warns."""
        backend = self.backend_tokenizer
        if isinstance(texts, str):
            return _Encoded(input_ids=backend.encode(texts, add_special_tokens=add_special_tokens).ids)
        inputs = list(zip(texts, seconds, strict=True)) if seconds else texts
        encodings = backend.encode_batch(inputs, add_special_tokens=add_special_tokens)
        encoded = _Encoded(input_ids=[each.ids for each in encodings])
        if self._about["gives_types"]:
            encoded["token_type_ids"] = [each.type_ids for each in encodings]
        encoded.encodings = encodings
        return encoded

    @property
    def mask_token(self) -> str:
        return self.backend_tokenizer.id_to_token(self._about["mask_token_id"])

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return self.backend_tokenizer.num_special_tokens_to_add(pair)

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return list(map(self.backend_tokenizer.id_to_token, ids))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        text = self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        for spaced in _CLEAN_UPS if self._about["cleans_up"] else ():
            text = text.replace(spaced, spaced.strip())
        return text
