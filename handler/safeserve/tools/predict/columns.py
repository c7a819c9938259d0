"""Which columns each task adds, and their cells from a reply."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safeserve.core import task_names
from safeserve.core.breaks import Span
from safeserve.core.errors import FatalError
from safeserve.core.jobs import expect
from safeserve.core.options import ClassifyOptions, EmbedOptions, EncoderOptions, QuestionOptions, ZeroShotOptions
from safeserve.core.scoring import MULTI_LABEL, MULTI_OUTPUT
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelInfo
from safeserve.tools.predict.texts import Unusable
from safeserve.tools.tables.added import Added, Column, Content
from safeserve.wire.params import defaults

Objects = list[dict[str, Any]]  # a reply, as a list even where it is one object
Labelled = list[Added]  # one row's new cells, or with `merge: none`, those of each of its pieces


class _Field(NamedTuple):
    column: Column
    read: Callable[[Objects], Any]


class Columns:
    def __init__(self, info: ModelInfo, settings: Settings, about_model: Mapping[str, str] = {}) -> None:
        self.options = options = expect(EncoderOptions, defaults.options_of(settings, info.task, info.sparse))
        if isinstance(options, ZeroShotOptions) and not options.candidate_labels:
            raise FatalError("Zero-shot classification needs labels. Add -p candidate_labels=one,another.")
        self.by_piece, self._about_model = options.merge == "none", about_model
        self.parameters: dict[str, Any] = {}  # those that the columns need, beside the model's own
        self._fields = self._for_task(info, settings, options)
        if self.by_piece or (options.merge == "max" and not isinstance(options, EmbedOptions)):
            self._fields += [_key("start", Content.WHOLE), _key("end", Content.WHOLE)]
        self._fields.append(_key("truncated", Content.FLAG, absent=False))
        self.columns = [*(field.column for field in self._fields), Column("error", Content.TEXT)]

    def cells(self, reply: Any) -> Labelled:
        if isinstance(reply, Unusable):
            return [[*(None for _ in self._fields), reply.reason]]
        answers = (each if isinstance(each, list) else [each] for each in (reply if self.by_piece else [reply]))
        return [[*(field.read(objects) for field in self._fields), None] for objects in answers]

    @staticmethod
    def spans(pieces: Labelled) -> list[Span | None]:
        return [None if error else (start, end) for *_, start, end, _, error in pieces]

    def _for_task(self, info: ModelInfo, settings: Settings, options: EncoderOptions) -> list[_Field]:
        if isinstance(options, ClassifyOptions):
            return self._for_classifier(info, options)
        if isinstance(options, ZeroShotOptions):
            return _for_zero_shot(options, settings.threshold)
        if isinstance(options, QuestionOptions):
            span = [_key("answer", Content.TEXT), _key("score", Content.NUMBER)]
            span += [_key("start", Content.WHOLE), _key("end", Content.WHOLE)]
            return span + ([_Field(Column("answers", Content.JSON), list)] if options.top_k > 1 else [])
        self.parameters["id"] = None  # It puts the value into an object, which also says whether the text was cut.
        if not isinstance(options, EmbedOptions):
            return [_key("candidates" if info.task == task_names.FILL_MASK else "entities", Content.JSON)]
        if options.sparse:
            return [_key("embedding", Content.JSON)]
        self.parameters["encoding_format"] = "float"
        size = min(options.dimensions or info.dimensions, info.dimensions)
        about = {
            **self._about_model,
            "prompt": info.prompts.find(options),
            "parameters": json.dumps(settings.parameters),
        }
        return [_Field(Column("embedding", Content.VECTOR, size, about), lambda got: got[0]["embedding"])]

    def _for_classifier(self, info: ModelInfo, options: ClassifyOptions) -> list[_Field]:
        if len(info.labels) > 1 and info.scoring in (MULTI_LABEL, MULTI_OUTPUT):
            self.parameters["top_k"] = None
            chosen = Column("labels", Content.TEXTS if info.scoring == MULTI_LABEL else Content.JSON)
            fields = [_Field(chosen, predicted_labels), *map(_score_of, info.labels)]
        else:
            self.parameters["top_k"] = options.top_k  # best first, even with return_all_scores
            fields = []
            for place in range(min(options.top_k or len(info.labels), len(info.labels))):
                fields += [_key("label", Content.TEXT, place), _key("score", Content.NUMBER, place)]
        if options.threshold is not None or info.threshold is not None:
            fields.append(_key("unsure", Content.FLAG))
        return fields + ([_key("attributions", Content.JSON)] if options.attributions else [])


def predicted_labels(objects: Objects) -> list[Any]:
    """A transformers model leaves the choice to its caller, unless there is a threshold."""
    if "labels" in objects[0]:
        return objects[0]["labels"]
    return [each["label"] for each in objects if each["score"] >= 0.5]


def _for_zero_shot(options: ZeroShotOptions, threshold: float | None) -> list[_Field]:
    def score_of(label: str) -> _Field:
        return _Field(Column(label, Content.NUMBER), lambda got: got[0]["scores"][got[0]["labels"].index(label)])

    fields = [
        _Field(Column("label", Content.TEXT), lambda got: got[0]["labels"][0]),
        _Field(Column("score", Content.NUMBER), lambda got: got[0]["scores"][0]),
        *map(score_of, options.candidate_labels if options.multi_label else ()),
    ]
    return fields if options.threshold is None and threshold is None else [*fields, _key("unsure", Content.FLAG)]


def _key(name: str, content: Content, place: int = 0, absent: Any = None) -> _Field:
    return _Field(Column(f"{name}_{place + 1}" if place else name, content), lambda got: got[place].get(name, absent))


def _score_of(label: str) -> _Field:
    def read(objects: Objects) -> float:
        return next(each["score"] for each in objects if each["label"] == label)

    return _Field(Column(label, Content.NUMBER), read)
