"""A request as a host hands it over, what it decodes to, and the reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeserve.core.jobs import Job

JSON, JSON_LINES, CSV, TEXT = "application/json", "application/jsonlines", "text/csv", "text/plain"
EVENTS = "text/event-stream"
_LINES_NAMED = 8


class Part(NamedTuple):
    content: bytes | bytearray  # as the host has it, since a burst of bodies should not be copied
    content_type: str = ""


class Incoming(NamedTuple):
    parts: dict[str, Part]  # one named "body", or a form's fields; and the parameters in the URL
    headers: dict[str, str]  # by lower-case name
    can_stream: bool = True
    context: Any = None  # for the user's hooks: the host's, as if this request were its only one

    @property
    def size(self) -> int:
        return sum(len(part.content) for part in self.parts.values())


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes
    more: bool = False  # a stream goes on
    warning: str = ""  # for a header, where the body has no place for it
    headers: Mapping[str, str] = {}


@dataclass(frozen=True)
class Style:
    """How a result is to be presented."""

    dialect: str = "inputs"  # the key that held the texts
    key: str = "generated_text"
    nested: bool = False  # a list of prompts gets a list for each
    with_prompt: bool = False  # or a reranked text
    details: bool = False  # TGI's; or in one of OpenAI's streams, the usage
    stream: bool = False
    tidy: bool = False
    model: str = "safeserve"
    profile: str = "pipeline"
    base64: bool = False  # an embedding
    most: int | None = None  # reranked texts


class Record(NamedTuple):
    """One JSON value, or one row. Its answer is one line of a JSON Lines reply."""

    texts: list[Any]  # each a Text
    options: Any  # Limits or Decoding
    is_list: bool = False
    line: int | None = None
    style: Style = Style()

    def name(self, position: int = 0) -> str:
        name = self.style.dialect + f"[{position}]" * self.is_list
        is_source = self.style.dialect == "sentences" and position == len(self.texts) - 1
        return f"line {self.line}: " * (self.line is not None) + ("source_sentence" if is_source else name)

    @property
    def answers(self) -> int:
        return len(self.texts) * self.options.count


@dataclass
class SkippedLines:
    """The lines of a body that get no answer. A caller who joins the reply to the body by position has to know."""

    first: list[int] = field(default_factory=list)
    count: int = 0

    def add(self, line: int, count: int = 1) -> None:
        self.first += range(line, line + min(count, _LINES_NAMED - len(self.first)))
        self.count += count

    @property
    def warning(self) -> str:
        if not self.count:
            return ""
        lines = ", ".join(map(str, sorted(self.first)))
        if more := self.count - len(self.first):
            lines += f" and {more:,} more"
        noun = "line" if self.count == 1 else "lines"
        return f"No answer is given for {noun} {lines} (empty, a title or a header)."


@dataclass
class Request:
    records: list[Record] = field(default_factory=list)
    reply_type: str = JSON
    by_line: bool = False  # it came as lines or rows, rather than as one value
    wants_status: bool = False
    skipped: SkippedLines = field(default_factory=SkippedLines)

    def job(self) -> Job:
        pairs = [(text, each) for record in self.records for text in record.texts for each in record.options.copies()]
        return Job([text for text, _ in pairs], [options for _, options in pairs])

    def name(self, index: int) -> str:
        """What the caller would call the text at this index of the job."""
        for record in self.records:
            if index < record.answers:
                return record.name(index // record.options.count)
            index -= record.answers
        return "inputs"
