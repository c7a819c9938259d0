"""Texts to token ids. Nothing leaves here that could index past one of the model's tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from safeserve.checkpoint.bounds import Bounds
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions

# Cutting a text's characters changes only the tokens of the word that was cut, and WordPiece gives a word at most 100.
_MARGIN = 128
_CHARACTERS_PER_TOKEN = 8  # a first guess, which grows for a text that needs more


class LibraryCall(NamedTuple):
    """What a model's own library is given for one text, since it tokenizes for itself."""

    text: Text
    arguments: dict[str, Any]


class Encoding(NamedTuple):
    ids: list[int]
    types: list[int] | None  # None: all zero
    truncated: bool = False
    picks: Sequence[int] | None = None  # the tokens whose outputs count; None: all
    call: LibraryCall | None = None

    @property
    def picked(self) -> Sequence[int]:
        return range(len(self.ids)) if self.picks is None else self.picks


class Tokenizer:
    def __init__(self, tokenizer: Any, bounds: Bounds, special: bool = True, if_empty: int | None = None) -> None:
        """`if_empty` is the token that stands for a text that gives none."""
        self.stock = tokenizer
        self._special = special
        self._if_empty = if_empty
        self.bounds = bounds
        self.min_tokens: int = 1 + (tokenizer.num_special_tokens_to_add() if special else 0)

    def __call__(self, texts: Sequence[Text], options: EncoderOptions) -> list[Encoding | RequestError]:
        pairs = [not isinstance(text, str) for text in texts]
        if any(pairs) and not all(pairs):
            return [tokens for text in texts for tokens in self([text], options)]
        try:
            limit = self.limit(options, any(pairs))
        except RequestError as error:
            return [error] * len(texts)
        side = options.side or self.stock.truncation_side
        parts = [self._shortened(text, limit, side) for text in texts]
        return [
            self.checked(tokens) if len(tokens.ids) <= limit else self._cut(part, part != text, tokens, limit, options)
            for text, part, tokens in zip(texts, parts, self._encode(parts), strict=True)
        ]

    def limit(self, options: EncoderOptions, pair: bool = False) -> int:
        limit = min(options.max_tokens or self.bounds.max_tokens, self.bounds.max_tokens)
        if limit < (least := self.stock.num_special_tokens_to_add(pair=True) + 2 if pair else self.min_tokens):
            message = f"A text cannot be cut to fewer than {least} tokens. Raise max_length or truncate."
            raise RequestError(Kind.INVALID_PARAMETER, message, limit)
        return limit

    def count(self, text: str, limit: int) -> int:
        """Without special tokens, and exact up to the limit."""
        return len(self.stock(self.shortened(text, limit), add_special_tokens=False, verbose=False)["input_ids"])

    def shortened(self, text: str, limit: int, side: str = "right") -> str:
        return shortened(text, limit, side, lambda part: len(self._encode([part])[0].ids))

    def _shortened(self, text: Text, limit: int, side: str) -> Text:
        if isinstance(text, str):
            return self.shortened(text, limit, side)
        return self.shortened(text[0], limit, side), self.shortened(text[1], limit, side)

    def _cut(
        self, text: Text, partly: bool, whole: Encoding, limit: int, options: EncoderOptions
    ) -> Encoding | RequestError:
        if not options.truncate:
            return too_long(f"at least {len(whole.ids):,}" if partly else f"{len(whole.ids):,}", limit)
        strategy = "longest_first" if isinstance(text, str) else options.strategy
        if strategy != "longest_first":
            uncut = text[1] if strategy == "only_first" else text[0]
            kept = self.count(uncut, limit) + self.stock.num_special_tokens_to_add(pair=True)
            if kept >= limit:
                message = f"does not fit in {limit:,} tokens, because the text that may not be cut is too long."
                return RequestError(Kind.TEXT_TOO_LONG, message, index=0)
        usual = self.stock.truncation_side
        try:
            self.stock.truncation_side = options.side or usual
            return self.checked(self._encode([text], truncation=strategy, max_length=limit)[0]._replace(truncated=True))
        finally:
            self.stock.truncation_side = usual

    def _encode(self, texts: Sequence[Text], **cutting: Any) -> list[Encoding]:
        columns = [texts] if isinstance(texts[0], str) else zip(*texts, strict=True)
        encoded = self.stock(
            *map(list, columns), add_special_tokens=self._special, return_attention_mask=False, verbose=False, **cutting
        )
        types = encoded.get("token_type_ids") or [()] * len(texts)
        return [
            Encoding(ids, kinds if any(kinds) else None) for ids, kinds in zip(encoded["input_ids"], types, strict=True)
        ]

    def checked(self, tokens: Encoding) -> Encoding | RequestError:
        if not tokens.ids and self._if_empty is not None:
            return Encoding([self._if_empty], None)
        if tokens.types and self.bounds.token_types == 1:  # RoBERTa with BERT's tokenizer learnt only the first type.
            tokens = tokens._replace(types=None)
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


def shortened(text: str, limit: int, side: str, count: Callable[[str], int]) -> str:
    """No more of the text than it takes to pass the limit."""
    characters = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    while characters < len(text):
        part = text[-characters:] if side == "left" else text[:characters]
        if count(part) >= limit + _MARGIN:
            return part
        characters *= 8
    return text


def too_long(count: str, limit: int) -> RequestError:
    message = f"has {count} tokens, and the limit is {limit:,}. Shorten it, or set truncate to true."
    return RequestError(Kind.TEXT_TOO_LONG, message, index=0)
