"""A request as a host hands it over, what it is parsed into, and the reply."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeserve.core.jobs import Input, Job, LabelScores, Pieces, Prediction, expect, expect_all
from safeserve.core.options import ClassifyOptions, Options

JSON, JSON_LINES, CSV, TEXT = "application/json", "application/jsonlines", "text/csv", "text/plain"
EVENTS = "text/event-stream"
_LINES_NAMED = 8

Id = str | int | float | None


class Part(NamedTuple):
    content: bytes | bytearray  # as the host has it, since a burst of bodies should not be copied
    content_type: str = ""


class RouteRules(NamedTuple):
    """What a route of another server's API decides, whatever the caller's headers say."""

    profile: str = ""
    accept: str = ""
    tgi_sampling: bool = False
    is_root: bool = False  # where Hugging Face's client expects TGI, and others expect /invocations
    cosine: bool = False  # for similarity, in place of the model's own measure
    openai_errors: bool = False
    pooled: bool = False  # A text gets one vector, even from a model with no pooling of its own.


class Incoming(NamedTuple):
    parts: dict[str, Part]  # one named "body", or a form's fields; and the parameters in the URL
    headers: dict[str, str]  # by lower-case name
    can_stream: bool = True
    context: Any = None  # for the user's hooks: the host's, as if this request were its only one
    name: str = ""  # The caller's own id for it, made fit for a log. It need not be unique.
    value: dict[str, Any] | None = None  # It stands for the body, where the host has had to parse that.
    rules: RouteRules = RouteRules()
    wants_tokens: bool = False  # in place of the model's answer
    wants_status: bool = False  # likewise
    wants_attributions: bool = False
    # For a caller in this process, which has a value and no bytes, and gets the reply's value in the same way.
    value_size: int = 0
    wants_value: bool = False
    reshape: Callable[[Any], Any] | None = None  # what a route does to the reply's value

    @property
    def size(self) -> int:
        return self.value_size + sum(len(part.content) for part in self.parts.values())

    @property
    def accept(self) -> str:
        return self.rules.accept or self.headers.get("accept", "")


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes
    more: bool = False  # a stream goes on
    warning: str = ""  # for a header, where the body has no place for it
    headers: Mapping[str, str] = {}
    value: Any = None  # in place of the body, if that was asked for

    @property
    def for_sagemaker(self) -> dict[str, str]:
        """SageMaker passes only this header on to its caller."""
        return {"X-Amzn-SageMaker-Custom-Attributes": self.warning[:200]} if self.warning else {}


@dataclass(frozen=True)
class Style:
    """How a result is to be presented."""

    dialect: str = "inputs"  # the key that held the texts
    key: str = "generated_text"
    nested: bool = False  # a list of prompts gets a list for each
    with_prompt: bool = False  # the reply repeats the prompt, or a reranked text
    details: bool = False  # TGI's; or in one of OpenAI's streams, the usage
    stream: bool = False
    tidy: bool = False  # clean_up_tokenization_spaces
    model: str = "safeserve"
    profile: str = "pipeline"
    base64: bool = False  # how to write an embedding
    most: int | None = None  # how many reranked texts to give
    cosine: bool = False


class Record(NamedTuple):
    """One JSON value, or one row. Its answer is one line of a JSON Lines reply."""

    texts: list[Input]
    options: Options
    is_list: bool = False
    line: int | None = None
    style: Style = Style()
    ids: Mapping[int | None, Id] = {}  # the caller's, by the text's position; under None, the one for all the others

    def name(self, position: int = 0) -> str:
        """What the caller would call the text at this position, such as "line 3: inputs[1]"."""
        name = f"{self.style.dialect}[{position}]" if self.is_list else self.style.dialect
        if self.style.dialect == "sentences" and position == len(self.texts) - 1:
            name = "source_sentence"
        return name if self.line is None else f"line {self.line}: {name}"

    def id_of(self, position: int) -> dict[str, Id]:
        """What the answer to this text gains."""
        key = position if position in self.ids else None
        return {"id": self.ids[key]} if key in self.ids else {}

    def echo(self, position: int) -> str:
        """What a completion of this text starts with: the prompt, if the caller wants it repeated."""
        return expect(str, self.texts[position]) if self.style.with_prompt else ""

    @property
    def answers(self) -> int:
        return len(self.texts) * self.options.count


@dataclass(frozen=True)
class Envelope:
    """What every part of one reply from a generator says about it."""

    request_id: str
    model_version: str
    created: int = field(default_factory=lambda: int(time.time()))


@dataclass
class SkippedLines:
    """The lines of a body that are no rows, and so get no answer."""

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
        return f"No answer is given for {noun} {lines} (empty, or a title)."


@dataclass
class Request:
    records: list[Record] = field(default_factory=list)
    reply_type: str = JSON
    by_line: bool = False  # it came as lines or rows, rather than as one value
    wants_status: bool = False
    wants_value: bool = False
    reshape: Callable[[Any], Any] | None = None
    skipped: SkippedLines = field(default_factory=SkippedLines)

    def job(self) -> Job:
        pairs = [(text, each) for record in self.records for text in record.texts for each in record.options.copies()]
        return Job([text for text, _ in pairs], [options for _, options in pairs], streamed=self.reply_type == EVENTS)

    def classified(self, predictions: Sequence[Prediction]) -> Iterator[LabelScores]:
        """Those that score the model's own labels. Zero-shot labels are a caller's text, and raw scores are logits."""
        remaining = iter(predictions)
        for record in self.records:
            own = list(itertools.islice(remaining, record.answers))
            if isinstance(record.options, ClassifyOptions) and record.options.function != "none":
                for each in own:
                    yield from expect_all(LabelScores, each.answers if isinstance(each, Pieces) else [each])

    def name(self, index: int) -> str:
        """What the caller would call the text at this index of the job."""
        for record in self.records:
            if index < record.answers:
                return record.name(index // record.options.count)
            index -= record.answers
        return "inputs"
