"""Texts to token ids. Nothing leaves here that could index past one of the model's tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

from safeserve.checkpoint.bounds import Bounds
from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Options

# Cutting a text's characters changes only the tokens of the word that was cut, and WordPiece gives a word at most 100.
_MARGIN = 128
_CHARACTERS_PER_TOKEN = 8  # a first guess, which grows for a text that needs more


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int] | None  # None: all zero
    truncated: bool = False


class Tokenizer:
    def __init__(
        self,
        tokenizer: Any,
        bounds: Bounds,
        clean: Callable[[str], str] = str,
        special: bool = True,
        if_empty: int | None = None,
    ) -> None:
        """`if_empty` is the token that stands for a text that gives none."""
        self._tokenizer = tokenizer
        self._clean = clean
        self._special = special
        self._if_empty = if_empty
        self.bounds = bounds
        self.min_tokens: int = special * tokenizer.num_special_tokens_to_add() + 1

    def __call__(self, texts: list[str], options: Options) -> list[Tokens | RequestError]:
        limit = min(options.max_tokens or self.bounds.max_tokens, self.bounds.max_tokens)
        if limit < self.min_tokens:
            message = f"A text cannot be cut to fewer than {self.min_tokens} tokens. Raise max_length or truncate."
            return [RequestError(Kind.INVALID_PARAMETER, message, limit) for _ in texts]
        texts = [self._clean(text) for text in texts]
        characters = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
        encoded = self._encode([self._clip(text, characters) for text in texts], limit + _MARGIN)
        return [
            self._checked(tokens)
            if len(tokens.ids) <= limit and len(text) <= characters
            else self._long(text, characters, limit, options.truncate)
            for text, tokens in zip(texts, encoded, strict=True)
        ]

    def _long(self, text: str, characters: int, limit: int, truncate: bool) -> Tokens | RequestError:
        """Reads no more of the text than it takes to pass the limit."""
        while True:
            part = self._clip(text, characters)
            [tokens] = self._encode([part], limit + _MARGIN)
            if len(tokens.ids) == limit + _MARGIN or characters >= len(text):
                break
            characters *= 8
        if len(tokens.ids) <= limit:
            return self._checked(tokens)
        if not truncate:
            count = f"{'at least ' * (len(tokens.ids) == limit + _MARGIN)}{len(tokens.ids):,}"
            message = f"has {count} tokens, and the limit is {limit:,}. Shorten it, or set truncate to true."
            return RequestError(Kind.TEXT_TOO_LONG, message, index=0)
        return self._checked(self._encode([part], limit)[0]._replace(truncated=True))

    def _clip(self, text: str, characters: int) -> str:
        return text[-characters:] if self._tokenizer.truncation_side == "left" else text[:characters]

    def _encode(self, texts: list[str], limit: int) -> list[Tokens]:
        encoded = self._tokenizer(
            texts, add_special_tokens=self._special, truncation=True, max_length=limit, return_attention_mask=False
        )
        types = encoded.get("token_type_ids") or [()] * len(texts)
        return [
            Tokens(ids, kinds if any(kinds) else None) for ids, kinds in zip(encoded["input_ids"], types, strict=True)
        ]

    def _checked(self, tokens: Tokens) -> Tokens | RequestError:
        if not tokens.ids and self._if_empty is not None:
            return Tokens([self._if_empty], None)
        if not tokens.ids:
            message = "gives no tokens with this model's tokenizer. Send some text."
        elif max(tokens.ids) >= self.bounds.vocabulary:
            message = (
                f"holds token id {max(tokens.ids):,}, and the model's embedding has {self.bounds.vocabulary:,} rows. "
                "That token was added to the tokenizer alone; remove it from the text."
            )
        elif tokens.types and 0 < self.bounds.token_types <= max(tokens.types):
            message = f"has token type {max(tokens.types)}, and the model has {self.bounds.token_types} of them."
        else:
            return tokens
        return RequestError(Kind.INVALID_INPUT, message, index=0)
