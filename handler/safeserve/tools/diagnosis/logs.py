"""Reads a log as people have it, and finds given fragments in it without looking at most of its lines."""

import collections
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import NamedTuple

from safeserve.diagnostics.entry import ANY_EXCEPTION, pattern

_BLOCK = 4 << 20
_MOST_IN_BLOCK = 300  # hits of one fragment; a storm of asserts repeats itself
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|#033)\[[0-9;]*[A-Za-z]")
_ESCAPES = {'\\"': '"', "\\'": "'", "\\u0027": "'", "\\u003c": "<", "\\u003e": ">", '""': '"', "\r\n": "\n"}
_OWN_JSON = re.compile(r'"level": "error", "message": "((?:[^"\\\n]|\\.)*)".*')  # of --log-format json
_BREAK = re.compile(r"\\n|#012|#015|\r")  # inside one line of the file
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:[.,](\d+))?(?:Z|[+-]\d\d:?\d\d)?|\b(1\d{12})\b")
_JOB = re.compile(
    r"\s*(?:\[(pod/[^\]]+)\]|([\w.-]+) +\| |([a-z][a-z0-9]*(?:[-_][a-z0-9]+)+): )|.*?\bW-\d+-(\S+)_[\w.]+(?:-std|\s)"
)
# What a handler logs of its callers' text may say anything.
_QUOTED = re.compile(r"""Received text|Generated text|input_data:|decoded input:|["']inputs["']: """)
_FRAME = re.compile(r'File "[^"\n]{1,300}", line \d+')
_LINE_END = re.compile(rf"\n|{_BREAK.pattern}")
# What follows a traceback's last frame and its source: a class's name, alone or with a message.
_RAISED = re.compile(r"""(?:^|(?<=[\s"]))(?:\w+\.)*(?:[A-Z]+[a-z]+\w*: |(?:[A-Z]+[a-z]+){2,}["}\s]*$)""")
_JAVA_TRACE = re.compile(r"(?:Exception|Error)(?=\n[^\n]{0,200}\bat [\w$.]+\()")
_NO_DIGITS = str.maketrans("", "", "0123456789")


class Hit(NamedTuple):
    sign: str
    line: int
    part: int  # a line with escaped breaks holds several
    text: str
    time: str  # empty if the line has none
    job: str

    @property
    def seconds(self) -> float | None:
        if self.time.isdecimal():  # milliseconds since 1970
            return int(self.time) / 1000
        try:
            return datetime.fromisoformat(self.time[:19]).timestamp()
        except ValueError:
            return None


def blocks(stream: io.BufferedReader, notes: list[str]) -> Iterator[str]:
    """Text in pieces that end with a line, without colours or escapes."""
    rest = ""
    for block in itertools.chain(_read(stream, notes), [""]):
        text = rest + block
        line_break = next((each for each in ("\n", "\\n") if each in text), "")
        end = (
            text.rfind(line_break) + len(line_break) if len(block) >= _BLOCK else len(text)
        )  # A short one is the last.
        text, rest = _OWN_JSON.sub(r"safeserve: error: \1", text[:end]), text[end:]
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
        starts += [(start, end, ANY_EXCEPTION) for start, end in _exceptions(text)]
        line, counted = first_line, 0
        for start, end, sign in sorted(starts):
            line, counted = line + text.count("\n", counted, start), start
            if hit := _hit(text, start, end, sign, line):
                yield hit
        first_line += text.count("\n")


def _exceptions(text: str) -> Iterator[tuple[int, int]]:
    """Where a traceback names its exception, whatever that is called."""
    yield from (found.span() for found in _both_ends(_JAVA_TRACE.finditer(text)))
    for frame in _both_ends(_FRAME.finditer(text)):
        following = text[frame.end() : frame.end() + 3000] + "\n"
        ends = list(itertools.islice(_LINE_END.finditer(following), 5))
        for before, after in itertools.pairwise(ends):
            line = following[before.end() : after.start()][:500]
            if _FRAME.search(line):
                break
            if raised := _RAISED.search(line):
                start = frame.end() + before.end() + raised.start()
                yield start, start + len(raised[0].rstrip())
                break


def _both_ends(matches: Iterator[re.Match[str]]) -> list[re.Match[str]]:
    """Some exports put the newest line first."""
    return [*itertools.islice(matches, _MOST_IN_BLOCK), *collections.deque(matches, _MOST_IN_BLOCK)]


def _hit(text: str, start: int, end: int, sign: str, line: int) -> Hit | None:
    begins = text.rfind("\n", 0, start) + 1
    prefix = _prefix(text, begins)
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


def _prefix(text: str, begins: int) -> str:
    """The start of the line. Java writes a trace's lines bare, so they take the time and the job of their record."""
    own = text[begins : begins + 400].partition("\n")[0]
    if _TIME.search(own) or _JOB.match(own):
        return own
    earlier = (line[:400] for line in reversed(text[max(0, begins - 10_000) : begins].splitlines()))
    return next(filter(_TIME.search, earlier), own)
