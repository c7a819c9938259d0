"""The words of a text, for attributions. They are the same for every model, whatever its tokens are."""

import re
import string
from collections.abc import Iterator

_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"  # kana and Han: each character counts as a word
_RUN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_PUNCTUATION = string.punctuation + "\u2018\u2019\u201c\u201d\u2026\u00ab\u00bb\u00bf\u00a1"


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Punctuation around a word is not part of it. Punctuation that stands alone, such as :(, is a word."""
    for run in _RUN.finditer(text):
        word = run[0].strip(_PUNCTUATION) or run[0]
        start = run.start() + run[0].index(word)
        yield start, start + len(word)


def count(text: str) -> int:
    return len(_RUN.findall(text))


def without(text: str, start: int, end: int) -> str:
    """One of the word's spaces goes with it, since some tokenizers read a spare one as a token."""
    before, after = text[:start], text[end:]
    if not before:
        return after.removeprefix(" ")
    return (before if after[:1].isalnum() else before.removesuffix(" ")) + after
