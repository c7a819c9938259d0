"""Texts to token ids. Nothing leaves here that could index past one of the model's tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from safeserve.checkpoint.bounds import Bounds
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions
from safeserve.engine.tokens import long_texts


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
        self._shortener = long_texts.Shortener(tokenizer) if tokenizer.is_fast else None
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
        parts = [self._parts(text, limit, side) for text in texts]
        found: list[Encoding | RequestError] = []
        for text, part, (tokens, described) in zip(texts, parts, self._encode(parts), strict=True):
            if len(tokens.ids) <= limit:
                found.append(self.checked(tokens))
            elif not options.truncate:
                found.append(too_long(len(tokens.ids) if part == text else None, limit))
            elif not self._leaves_room(part, limit, options.strategy):
                message = f"does not fit in {limit:,} tokens, because the text that may not be cut is too long."
                found.append(RequestError(Kind.TEXT_TOO_LONG, message, index=0))
            elif described:
                spans = _spans(described.sequence_ids)
                kept = self._kept(text, part, list(map(len, spans)), len(tokens.ids) - limit, options.strategy)
                found.append(self.checked(_cut(tokens, spans, kept, side)))
            else:
                found.append(self.checked(self._cut_in_python(part, limit, options.strategy, side)))
        return found

    def limit(self, options: EncoderOptions, pair: bool = False) -> int:
        limit = min(options.max_tokens or self.bounds.max_tokens, self.bounds.max_tokens)
        if limit < (least := self.stock.num_special_tokens_to_add(pair=True) + 2 if pair else self.min_tokens):
            message = f"A text cannot be cut to fewer than {least} tokens. Raise max_length or truncate."
            raise RequestError(Kind.INVALID_PARAMETER, message, limit)
        return limit

    def count(self, text: str, limit: int) -> int:
        """Without special tokens, and exact up to the limit."""
        for part in long_texts.parts(text, limit, "right"):
            if (found := self._count(part.rstrip())) > limit + long_texts.MARGIN:
                return found
        return self._count(text)

    def _count(self, text: str) -> int:
        return len(self.stock(text, add_special_tokens=False, verbose=False)["input_ids"])

    def shortened(self, text: str, limit: int, side: str = "right") -> str:
        """The text itself, or a part that has more than `limit` tokens and keeps the same ones."""
        if self._shortener:
            return self._shortener.smallest(text, limit, side)
        return long_texts.at_end_of_word(text, limit, side, self._count)

    def part(self, text: str, limit: int, side: str) -> str:
        """The same for a text that is read only once, where it does not pay to find the smallest part."""
        return self._shortener.settled(text, limit, side) if self._shortener else self.shortened(text, limit, side)

    def _parts(self, text: Text, limit: int, side: str) -> Text:
        if isinstance(text, str):
            return self.part(text, limit, side)
        if self._shortener:
            return self.shortened(text[0], limit, side), self.shortened(text[1], limit, side)
        return long_texts.in_same_order(text, limit, lambda each, most: self.shortened(each, most, side), self.count)

    def _leaves_room(self, text: Text, limit: int, strategy: str) -> bool:
        if isinstance(text, str) or strategy == "longest_first":
            return True
        uncut = text[1] if strategy == "only_first" else text[0]
        return self.count(uncut, limit) + self.stock.num_special_tokens_to_add(pair=True) < limit

    def _kept(self, text: Text, part: Text, lengths: list[int], excess: int, strategy: str) -> list[int]:
        """How many tokens of each text a fast tokenizer keeps.

        It is not asked, since it would also build all that overflows, which for a pair takes quadratic time.
        """
        room = sum(lengths) - excess
        if isinstance(text, str) or strategy != "longest_first":
            cut = int(strategy == "only_second" and not isinstance(text, str))
            other = lengths[1 - cut]
        else:  # The shorter text gets half of the room at most.
            in_doubt = part != text and room % 2 and min(lengths) > room // 2
            cut = long_texts.longer(text, self.count) if in_doubt else int(lengths[0] <= lengths[1])
            other = min(lengths[1 - cut], room // 2)
        return [other, room - other] if cut else [room - other, other]

    def _cut_in_python(self, text: Text, limit: int, strategy: str, side: str) -> Encoding:
        usual, self.stock.truncation_side = self.stock.truncation_side, side
        try:
            [(tokens, _)] = self._encode(
                [text], truncation=True if isinstance(text, str) else strategy, max_length=limit
            )
        finally:
            self.stock.truncation_side = usual
        return tokens._replace(truncated=True)

    def _encode(self, texts: Sequence[Text], **cutting: Any) -> list[tuple[Encoding, Any]]:
        """Each with the description that a fast tokenizer gives of it."""
        columns = [texts] if isinstance(texts[0], str) else zip(*texts, strict=True)
        encoded = self.stock(
            *map(list, columns), add_special_tokens=self._special, return_attention_mask=False, verbose=False, **cutting
        )
        types = encoded.get("token_type_ids") or [()] * len(texts)
        rows = zip(encoded["input_ids"], types, encoded.encodings or [None] * len(texts), strict=True)
        return [(Encoding(ids, kinds if any(kinds) else None), described) for ids, kinds, described in rows]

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


def _spans(owners: list[int | None]) -> list[range]:
    """Where the tokens of the first text lie, and those of the second. `owners` has None for the marks around them."""
    starts = [owners.index(owner) if owner in owners else 0 for owner in (0, 1)]
    return [range(start, start + owners.count(owner)) for owner, start in enumerate(starts)]


def _cut(tokens: Encoding, spans: list[range], kept: list[int], side: str) -> Encoding:
    ids, types = list(tokens.ids), list(tokens.types or ())
    for span, count in sorted(zip(spans, kept, strict=True), key=lambda each: -each[0].start):
        dropped = span[: len(span) - count] if side == "left" else span[count:]
        del ids[dropped.start : dropped.stop], types[dropped.start : dropped.stop]
    return Encoding(ids, types or None, truncated=True)


def too_long(count: int | None, limit: int) -> RequestError:
    """Without a count, only a part of the text was read."""
    has = f"more than {limit:,}" if count is None else f"{count:,}"
    message = f"has {has} tokens, and the limit is {limit:,}. Shorten it, or set truncate to true."
    return RequestError(Kind.TEXT_TOO_LONG, message, index=0)
