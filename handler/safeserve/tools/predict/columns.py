"""Which columns each task adds, and their cells from a reply."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safeserve.core import task_names
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.options import ClassifyOptions, EmbedOptions, EncoderOptions, QuestionOptions, ZeroShotOptions
from safeserve.core.scoring import MULTI_LABEL, MULTI_OUTPUT
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelInfo
from safeserve.tools.predict.texts import Unusable
from safeserve.tools.tables.added import Added, Column, Content
from safeserve.wire.dialects import profiles
from safeserve.wire.message import RouteRules
from safeserve.wire.params.encoder import read_options

Objects = list[dict[str, Any]]  # a reply, as a list even where it is one object


class _Field(NamedTuple):
    column: Column
    read: Callable[[Objects], Any]


class Columns:
    def __init__(self, info: ModelInfo, settings: Settings, parameters: Mapping[str, Any]) -> None:
        default = profiles.default_record(settings, info.task, profiles.PIPELINE, info.sparse, RouteRules())
        assert isinstance(default.options, EncoderOptions)
        try:
            options, _ = read_options(dict(parameters), default.options, default.style)
        except RequestError as error:
            raise FatalError(f"--parameter: {error.reply}") from None
        self.parameters = dict(parameters)  # with those that the columns need
        self._fields = [*self._for_task(info, settings, options), _key("truncated", Content.FLAG, absent=False)]
        self.columns = [*(field.column for field in self._fields), Column("error", Content.TEXT)]

    def cells(self, reply: Any) -> Added:
        if isinstance(reply, Unusable):
            return [*(None for _ in self._fields), reply.reason]
        objects = reply if isinstance(reply, list) else [reply]
        return [*(field.read(objects) for field in self._fields), None]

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
        return [_Field(Column("embedding", Content.VECTOR, size), lambda got: got[0]["embedding"])]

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
