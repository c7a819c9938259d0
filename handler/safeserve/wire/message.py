"""A request as a host hands it over, what it decodes to, and the reply."""

from dataclasses import dataclass, field
from typing import NamedTuple

from safeserve.core.requests import Job, Options

JSON, JSON_LINES, CSV, TEXT = "application/json", "application/jsonlines", "text/csv", "text/plain"


class Part(NamedTuple):
    content: bytes
    content_type: str = ""


class Incoming(NamedTuple):
    parts: dict[str, Part]  # one named "body", or a form's fields
    headers: dict[str, str]  # by lower-case name


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes


class Record(NamedTuple):
    """One JSON value, or one row. Its answer is one line of a JSON Lines reply."""

    texts: list[str]
    options: Options
    is_list: bool = False
    line: int | None = None

    def name(self, position: int = 0) -> str:
        return f"line {self.line}: " * (self.line is not None) + "inputs" + f"[{position}]" * self.is_list


@dataclass
class Request:
    records: list[Record] = field(default_factory=list)
    reply_type: str = JSON
    by_line: bool = False  # it came as lines or rows, rather than as one value
    wants_status: bool = False

    def job(self) -> Job:
        texts = [text for record in self.records for text in record.texts]
        return Job(texts, [record.options for record in self.records for _ in record.texts])

    def name(self, index: int) -> str:
        """What the caller would call the text at this index of the job."""
        for record in self.records:
            if index < len(record.texts):
                return record.name(index)
            index -= len(record.texts)
        return "inputs"
