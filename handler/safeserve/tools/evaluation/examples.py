"""A file's texts with their true labels, and a model's scores for them."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.archives.source import Source
from safeserve.checkpoint.calibration import parameters_of
from safeserve.checkpoint.identity import Identity
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.core.options import ClassifyOptions
from safeserve.core.scoring import CALIBRATED, MULTI_LABEL, SINGLE_LABEL
from safeserve.core.settings import Settings
from safeserve.hosts.local.session import Session
from safeserve.tools.evaluation import truth
from safeserve.tools.evaluation.truth import Labels
from safeserve.tools.predict.answers import answer, settings_for
from safeserve.tools.predict.columns import predicted_labels
from safeserve.tools.predict.progress import Progress
from safeserve.tools.predict.texts import FileOptions, Input, TextColumns, Unusable, in_chunks
from safeserve.tools.tables.table import Wanted
from safeserve.wire.params import defaults

_USUAL_COLUMNS = ("label", "labels", "label_text", "category", "class", "intent")
_FUNCTIONS: dict[str | None, str] = {SINGLE_LABEL: "softmax", MULTI_LABEL: "sigmoid"}


@dataclass(frozen=True)
class Scored:
    """One model's answers, beside the truth."""

    about: dict[str, Any]  # of the status: what answered
    identity: Identity
    labels: list[str]
    multi_label: bool
    scores: NDArray[Any]  # [rows, labels]
    confidence: NDArray[Any]  # [rows]: the score of the model's pick
    predicted: list[Labels]
    truth: list[Labels]
    truncated: int  # rows
    parameters: dict[str, Any]  # those that change what the model reads

    @property
    def right(self) -> NDArray[np.bool_]:
        return np.array([each == wanted for each, wanted in zip(self.predicted, self.truth, strict=True)])

    def indicators(self, rows: Sequence[Labels], labels: Sequence[str] = ()) -> NDArray[np.bool_]:
        """[rows, labels]: whether each row has each label."""
        return np.array([[label in row for label in labels or self.labels] for row in rows])


def _options(session: Session, name: str) -> ClassifyOptions:
    options = defaults.options_of(session.settings, session.info.task, sparse=False)
    if not isinstance(options, ClassifyOptions) or options.function not in (None, _FUNCTIONS[session.info.scoring]):
        raise FatalError(f"With its parameters, {name} does not give its own probabilities. Leave those out.")
    if options.merge == "none":
        raise FatalError("A row has one label, so merge cannot be none here. Add -p merge=max.")
    return options


class Examples:
    def __init__(self, file: FileOptions, label_column: str | None) -> None:
        texts = TextColumns(file, task_names.CLASSIFICATION)
        self.path, self.unit = file.path, texts.table.unit
        place = texts.table.find(Wanted("--label-column", (label_column,) if label_column else _USUAL_COLUMNS))
        self.lines: list[int] = []
        self.inputs: list[Input] = []
        self._cells: list[Any] = []
        self.unusable = 0
        for row in texts.table.rows():
            if not isinstance(found := texts.input_of(row), Unusable):
                self.lines.append(row.line)
                self.inputs.append(found)
                self._cells.append(row.cells[place])
            else:
                self.unusable += 1

    def scored_by(self, source: Source, flags: Mapping[str, str]) -> Scored:
        checkpoint = source.checkpoint.under(Settings(**source.checkpoint.chosen(os.environ, flags)))
        if checkpoint.task != task_names.CLASSIFICATION:
            raise FatalError(f"{source.name} is a model for {checkpoint.task}, and this command is for classifiers.")
        with contextlib.closing(Session(source, flags, settings_for(len(self.inputs)))) as session:
            info = session.info
            if info.scoring not in CALIBRATED or info.task == task_names.ZERO_SHOT or len(info.labels) < 2:
                raise FatalError(f"{source.name} does not give a probability for each of several labels of its own.")
            options = _options(session, source.name)
            multi_label, truncated = info.scoring == MULTI_LABEL, 0
            wanted = self._truth(info.labels, multi_label, source.name)
            scores, confidence = np.zeros((len(wanted), len(info.labels))), np.zeros(len(wanted))
            columns, predicted = {label: place for place, label in enumerate(info.labels)}, list[Labels]()
            progress = Progress(len(wanted))
            for chunk in in_chunks(iter(self.inputs)):
                for reply in answer(session, chunk, {"top_k": None, "attributions": False}):
                    if isinstance(reply, Unusable):
                        raise FatalError(
                            f"At {self.unit} {self.lines[len(predicted)]:,} of {self.path}, {reply.reason}"
                        )
                    scores[len(predicted), [columns[each["label"]] for each in reply]] = [
                        each["score"] for each in reply
                    ]
                    confidence[len(predicted)] = reply[0]["score"]
                    truncated += "truncated" in reply[0]
                    predicted.append(tuple(sorted(predicted_labels(reply))) if multi_label else (reply[0]["label"],))
                progress.show(len(predicted))
            status = session.status()
        if not multi_label:
            truth.check_numbering(self._cells, wanted, predicted, source.name)
        about = {
            name: status[name]
            for name in ("model_version", "mode", "precision", "temperature", "threshold", "parameters")
        }
        about |= {} if options.threshold is None else {"threshold": options.threshold}
        return Scored(
            {"model": source.name, **about},
            session.identity,
            info.labels,
            multi_label,
            scores,
            confidence,
            predicted,
            wanted,
            truncated,
            parameters_of(options, info.prompts),
        )

    def _truth(self, labels: Sequence[str], multi_label: bool, model: str) -> list[Labels]:
        if not multi_label:  # To a multi-label model, an empty cell says that no label applies.
            self._drop_unlabelled()
        if not self.inputs:
            raise FatalError(f"{self.path} has no row with both a text and a label.")
        return truth.read(self._cells, labels, multi_label, model)

    def _drop_unlabelled(self) -> None:
        kept = [place for place, cell in enumerate(self._cells) if not truth.is_blank(cell)]
        self.unusable += len(self._cells) - len(kept)
        self.lines, self.inputs = [self.lines[place] for place in kept], [self.inputs[place] for place in kept]
        self._cells = [self._cells[place] for place in kept]
