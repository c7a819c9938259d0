"""Finds a short part of a long text that gives the very tokens which the whole text would keep.

Tokenizing a megabyte takes most of a second, and a model reads a few hundred tokens of it. But a cut can change every
token of the word that it falls in, and a word may be of any length. So a part counts only once the kept tokens lie in
words that the cut cannot have reached, or beyond a seam that no token can cross. Where there is no such part, the whole
text is tokenized, once.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from safeserve.core.errors import Kind, RequestError

MARGIN = 128  # tokens beside a cut. WordPiece gives a word at most 100, and an added token in pieces has fewer.
_CHARACTERS_PER_TOKEN = 8  # a first guess, which grows for a text that needs more
_CUTS_TRIED = 32
_LONGEST_RUN = 100_000  # characters without the end of a word, where a tokenizer is too slow to read on
_END_OF_WORD = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_NOT_LETTERS = re.compile(r"<.+>")  # a token for a byte, or for what the vocabulary lacks


def parts(text: str, limit: int, side: str) -> Iterator[str]:
    """Ever longer ones, of the end that is kept. Past a quarter of the text, the whole is little dearer."""
    characters = (limit + MARGIN) * _CHARACTERS_PER_TOKEN
    while 4 * characters < len(text):
        yield text[-characters:] if side == "left" else text[:characters]
        characters *= 8


def at_end_of_word(text: str, limit: int, side: str, count: Callable[[str], int]) -> str:
    """For a tokenizer that only says how many tokens a text has. The cut falls between words."""
    for part in parts(text, limit, side):
        ends = [found.start() for found in _END_OF_WORD.finditer(part)]
        words = "" if not ends else part[ends[0] :] if side == "left" else part[: ends[-1]]
        if words and count(words) > limit + MARGIN:
            return words
        if len(part) - len(words) > _LONGEST_RUN and count(part) > limit + MARGIN:
            message = (
                f"A text runs for more than {_LONGEST_RUN:,} characters without a break between words. Shorten it."
            )
            raise RequestError(Kind.TEXT_TOO_LONG, message)
    return text


def longer(pair: tuple[str, str], count: Callable[[str, int], int]) -> int:
    """Which has more tokens, and so gets the odd one where both are cut. In a tie it is the second.

    `count` is exact up to its second argument.
    """
    quick = int(len(pair[1]) < len(pair[0]))
    counts = {quick: count(pair[quick], 4 * len(pair[quick]))}
    counts[1 - quick] = count(pair[1 - quick], counts[quick])
    return int(counts[0] <= counts[1])


def in_same_order(
    pair: tuple[str, str], limit: int, shorten: Callable[[str, int], str], count: Callable[[str, int], int]
) -> tuple[str, str]:
    """For a tokenizer that cuts a pair itself: the longer text's part has to be the longer one too."""
    short = [shorten(each, limit) for each in pair]
    if tuple(short) == pair:
        return pair
    counts, which = [count(each, 4 * len(each)) for each in short], longer(pair, count)
    if counts[which] <= counts[1 - which]:
        short[which] = shorten(pair[which], max(limit, counts[1 - which]))
    return short[0], short[1]


class Shortener:
    """For a fast tokenizer, which says where each token and each of its words lies."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self.smallest = functools.lru_cache(2)(self._smallest)  # A query stands in every pair of its request.

    def settled(self, text: str, limit: int, side: str) -> str:
        """The text itself, or a part that has more than `limit` tokens, of which that many are the text's own."""
        is_settled = self._end_is_settled if side == "left" else self._start_is_settled
        for part in parts(text, limit, side):
            if len(encoding := self._encode(part)) > limit + MARGIN and is_settled(part, encoding, limit):
                return part
        return text

    def _encode(self, text: str) -> Any:
        return self._stock([text], add_special_tokens=False, return_attention_mask=False, verbose=False).encodings[0]

    def _start_is_settled(self, part: str, encoding: Any, limit: int) -> bool:
        # A special token may swallow any amount of white space before it.
        edge = len(part[: encoding.token_to_chars(len(encoding) - MARGIN)[0]].rstrip())
        if encoding.word_to_chars(encoding.token_to_word(limit))[1] < edge:
            return True
        after = range(limit, min(limit + MARGIN, len(encoding)))
        return self._has_seam(encoding, [at for at in after if encoding.token_to_chars(at)[1] < edge])

    def _end_is_settled(self, part: str, encoding: Any, limit: int) -> bool:
        # Digits may be split in threes from their start, and white space into added tokens. A cut shifts such a run.
        first = len(encoding) - limit - 1
        start, margin = encoding.token_to_chars(first)[0], encoding.token_to_chars(MARGIN - 1)[1]
        edge = next((at for at in range(margin, start) if not (part[at].isnumeric() or part[at].isspace())), start)
        if (token := encoding.char_to_token(edge)) is not None and encoding.ids[token] in self._added:
            return False
        if encoding.word_to_chars(encoding.token_to_word(first))[0] > edge:
            return True
        # Unigram sums scores from the word's start, so rounding may break a tie otherwise once that has moved.
        is_bpe = type(self._stock.backend_tokenizer.model).__name__ == "BPE"
        before = range(max(first - MARGIN, 0), first + 1)
        return is_bpe and self._has_seam(encoding, [at for at in before if encoding.token_to_chars(at)[0] > edge])

    def _smallest(self, text: str, limit: int, side: str) -> str:
        """The same, for a text that will be read many times. Once the kept tokens are known, a cut can be tried."""
        if not any(parts(text, limit, side)):
            return text
        text = self.settled(text, limit, side)
        if len(encoding := self._encode(text)) <= limit + MARGIN:
            return text
        kept = slice(-limit - 1, None) if side == "left" else slice(limit + 1)
        wanted = encoding.ids[kept]
        cut = encoding.token_to_chars(len(encoding) - limit - MARGIN if side == "left" else limit + MARGIN)[0]
        places = range(cut, cut + _CUTS_TRIED)
        budget = len(text)  # Trying may cost as much as tokenizing the text again would.
        for part in (text[place:] if side == "left" else text[:place] for place in places):
            if (budget := budget - len(part)) < 0:
                break
            if self._encode(part).ids[kept] == wanted:
                return part
        return text

    def _has_seam(self, encoding: Any, places: list[int]) -> bool:
        """Whether two of these tokens meet at letters that no token has side by side.

        Chinese has no spaces, and Llama's tokenizer takes any text for one word, but both have such seams everywhere.
        """
        backend, ids = self._stock.backend_tokenizer, encoding.ids
        if getattr(backend.model, "continuing_subword_prefix", None):
            return False
        tokens = [backend.id_to_token(ids[at]) for at in places]
        pairs = (pair for pair in itertools.pairwise(tokens) if not any(map(_NOT_LETTERS.fullmatch, pair)))
        return any(letters not in self._vocabulary for letters in {left[-1] + right[0] for left, right in pairs})

    @functools.cached_property
    def _vocabulary(self) -> str:
        return "\0".join(self._stock.backend_tokenizer.get_vocab())

    @functools.cached_property
    def _added(self) -> set[int]:
        return set(self._stock.backend_tokenizer.get_added_tokens_decoder())
