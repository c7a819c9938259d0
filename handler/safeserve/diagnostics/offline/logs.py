"""Reads a log as people have it, and finds given fragments in it without looking at most of its lines."""

import collections
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from safeserve.diagnostics.entry import pattern

_BLOCK = 4 << 20
_MOST_IN_BLOCK = 300  # hits of one fragment; a storm of asserts repeats itself
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|#033)\[[0-9;]*[A-Za-z]")
_ESCAPES = {'\\"': '"', "\\'": "'", "\\u0027": "'", "\\u003c": "<", "\\u003e": ">", '""': '"', "\r\n": "\n"}
_BREAK = re.compile(r"\\n|#012|#015|\r")  # inside one line of the file
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:[.,](\d+))?(?:Z|[+-]\d\d:?\d\d)?|\b(1\d{12})\b")
_JOB = re.compile(
    r"\s*(?:\[(pod/[^\]]+)\]|([\w.-]+) +\| |([a-z][a-z0-9]*(?:[-_][a-z0-9]+)+): )|.*?\bW-\d+-(\S+)_[\w.]+(?:-std|\s)"
)
# What a handler logs of its callers' text may say anything.
_QUOTED = re.compile(r"""Received text|Generated text|input_data:|decoded input:|["']inputs["']: """)
_NO_DIGITS = str.maketrans("", "", "0123456789")


class Hit(NamedTuple):
    sign: str
    line: int
    part: int  # a line with escaped breaks holds several
    text: str
    time: str  # empty if the line has none
    job: str


def blocks(stream: io.BufferedReader, notes: list[str]) -> Iterator[str]:
    """Text in pieces that end with a line, without colours or escapes."""
    rest = ""
    for block in itertools.chain(_read(stream, notes), [""]):
        text = rest + block
        end = (text.rfind("\n") + 1 or text.rfind("\\n") + 1 or len(text)) if block else len(text)
        text, rest = text[:end], text[end:]
        for escape, plain in _ESCAPES.items():
            text = text.replace(escape, plain)
        yield _COLOUR.sub("", text) if any(start in text for start in ("\x1b", "1b[", "1B[", "#033")) else text


def _read(stream: io.BufferedReader, notes: list[str]) -> Iterator[str]:
    """A line at a time, so that all before the damage in a gzip file is kept."""
    source = gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
    block = io.StringIO()
    try:
        lines = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "replace", newline="")
        while line := lines.readline(_BLOCK):
            block.write(line)
            if block.tell() >= _BLOCK:
                yield block.getvalue()
                block = io.StringIO()
    except (EOFError, zlib.error, gzip.BadGzipFile):
        notes.append("The gzip file is cut short or damaged, so only its start was read.")
    if block.tell():
        yield block.getvalue()


def find(texts: Iterator[str], signs: Collection[str]) -> Iterator[Hit]:
    words = {sign: sign.replace("*", " ").translate(_NO_DIGITS).split() for sign in signs}
    first_line = 1
    for text in texts:
        # Without its digits a log has few different words, so this rules out most fragments at little cost.
        vocabulary = b" ".join(set(text.encode().translate(None, b"0123456789").split())).decode()
        starts = [
            (found.start(), found.end(), sign)
            for sign in signs
            if all(word in vocabulary for word in words[sign])
            for found in _both_ends(pattern(sign).finditer(text))
        ]
        line, counted = first_line, 0
        for start, end, sign in sorted(starts):
            line, counted = line + text.count("\n", counted, start), start
            if hit := _hit(text, start, end, sign, line):
                yield hit
        first_line += text.count("\n")


def _both_ends(matches: Iterator[re.Match[str]]) -> list[re.Match[str]]:
    """Some exports put the newest line first."""
    return [*itertools.islice(matches, _MOST_IN_BLOCK), *collections.deque(matches, _MOST_IN_BLOCK)]


def _hit(text: str, start: int, end: int, sign: str, line: int) -> Hit | None:
    begins = text.rfind("\n", 0, start) + 1
    prefix = text[begins : begins + 400].partition("\n")[0]
    before = _BREAK.split(text[max(begins, start - 500) : start])[-1]
    after = _BREAK.split(text[end : end + 300].partition("\n")[0])[0]
    if _QUOTED.search(before):
        return None
    time = _TIME.search(prefix)
    job = _JOB.match(_TIME.sub("", prefix))
    return Hit(
        sign,
        line,
        max(begins, start - len(before)) - begins,
        "".join(each if each.isprintable() else " " for each in before + text[start:end] + after).strip(),
        " ".join(filter(None, time.groups())) if time else "",
        next(filter(None, job.groups())) if job else "",
    )
