"""Where a text's paragraphs and sentences lie. They are the same for every model, whatever its tokens are.

The handler may import only what SageMaker's images have, and none of those libraries finds sentences.
"""

import re
from collections.abc import Iterable, Iterator

Span = tuple[int, int]  # the first character, and the one after the last

_LINE_BREAK = r"(?:\r\n|\r(?!\n)|[\n\x85\u2028])"
# A quoted e-mail's empty lines keep their >.
_EMPTY_LINE = re.compile(rf"{_LINE_BREAK}(?:[^\S\r\n\x85\u2028]|>)*{_LINE_BREAK}(?:[\s>]*[\r\n\x85\u2028])?|[\f\u2029]")
_WIDE_STOPS = "\u3002\uff01\uff1f\uff61"  # of Chinese and Japanese, which need no space after them
_STOPS = ".!?\u2026\u0964\u0965\u061f\u06d4\u0589\u1362" + _WIDE_STOPS
_CLOSERS = "\"')\\]\u2019\u201d\u00bb\u300d\u300f\u300b\u3011\uff09"
_OPENERS = "\"'([\u2018\u201c\u00ab\u00bf\u00a1"
_STOP = re.compile(rf"(?P<stops>[{_STOPS}]+)[{_CLOSERS}]*")
_NEXT_WORD = re.compile(rf"\s+[{re.escape(_OPENERS)}]*(\w*)")
_END_OF_LINE = re.compile(r"[^\S\r\n]*[\r\n]")
_VISIBLE = re.compile(r"\S")
_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_LAST_WORD = re.compile(r"[\w.]*\Z")
_INITIALS = re.compile(r"[^\W\d](\.[^\W\d]{1,2})*|[^\W\d]{2}(\.[^\W\d])+")  # J, U.S, e.g and Ph.D
_LONGEST_ABBREVIATION = 12
_ABBREVIATIONS = re.compile(
    "mr|mrs|ms|mx|dr|prof|sr|jr|st|mt|rev|hon|gen|gov|sen|capt|col|lt|sgt|inc|ltd|co|corp|dept|ave|blvd|rd|"
    "etc|vs|cf|al|approx|est|ca|incl|excl|acct|jan|feb|aug|sept?|oct|nov|dec|"
    "hr|fr|bzw|usw|vgl|ggf|inkl|evtl|str|mme|mlle|sra|srta|sig|dott|ecc"
)
_BEFORE_A_NUMBER = re.compile("nos?|nr|figs?|vol|pp|art|sec|ch|ref|tel|ext|max|min|mar|apr|jun|jul")
# After an abbreviation a capital is usually a name's. These words are none.
_OPENING_WORDS = re.compile(
    "The|This|That|These|There|Then|It|I|We|You|He|She|They|My|Our|Your|But|And|However|If|When|What|Why|How|Please"
)


def paragraphs(text: str) -> Iterator[Span]:
    """Empty lines part them. A text that has none is parted where a line ends with a sentence."""
    first = _VISIBLE.search(text)
    start, end = first.start() if first else 0, len(text.rstrip())
    if _EMPTY_LINE.search(text, start, end):
        gaps: Iterable[Span] = (gap.span() for gap in _EMPTY_LINE.finditer(text, start, end))
    else:
        gaps = ((at, at) for at in _ends_of_sentences(text, start, end) if _END_OF_LINE.match(text, at))
    return _between(text, start, end, gaps)


def sentences(text: str) -> Iterator[Span]:
    for start, end in paragraphs(text):
        yield from _between(text, start, end, ((at, at) for at in _ends_of_sentences(text, start, end)))


def _between(text: str, start: int, end: int, gaps: Iterable[Span]) -> Iterator[Span]:
    for gap_start, gap_end in gaps:
        yield from _trimmed(text, start, gap_start)
        start = gap_end
    yield from _trimmed(text, start, end)


def _trimmed(text: str, start: int, end: int) -> Iterator[Span]:
    """Without the white space around it, and not at all if nothing else is left."""
    if first := _VISIBLE.search(text, start, end):
        yield first.start(), start + len(text[start:end].rstrip())


def _ends_of_sentences(text: str, start: int, end: int) -> Iterator[int]:
    for stop in _STOP.finditer(text, start, end):
        if _ends_a_sentence(text, start, stop):
            following = _VISIBLE.search(text, stop.end(), end)
            start = following.start() if following else end
            yield stop.end()


def _ends_a_sentence(text: str, start: int, stop: re.Match[str]) -> bool:
    """`start` is that of the sentence."""
    stops = stop["stops"]
    if stops[-1] in _WIDE_STOPS or (stops[-1] in "!?" and _HAN_OR_KANA.match(text, stop.end())):
        return True
    if not (following := _NEXT_WORD.match(text, stop.end())):  # as in 3.5 and example.com
        return False
    next_word = following[1]
    if next_word[:1].islower() and not text[start].islower():  # This writer would have used a capital.
        return False
    if stops != ".":
        return True
    last = _LAST_WORD.search(text, max(start, stop.start() - _LONGEST_ABBREVIATION), stop.start())
    assert last
    word = last[0].lower()
    if word.isdecimal() and (last.start() == start or text[last.start() - 1] in "\r\n"):  # It numbers an item.
        return False
    if _BEFORE_A_NUMBER.fullmatch(word):
        return not next_word[:1].isdecimal()
    is_initials = _INITIALS.fullmatch(word) and text[last.start() - 1 : last.start()] not in ("'", "\u2019")
    if is_initials or _ABBREVIATIONS.fullmatch(word):
        return bool(_OPENING_WORDS.fullmatch(next_word))
    return True
