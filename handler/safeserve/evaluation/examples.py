"""A file's texts with their true labels, and a model's scores for them."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.archives.source import Source
from safeserve.checkpoint.identity import Identity
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.scoring import CALIBRATED, MULTI_LABEL
from safeserve.core.settings import Settings
from safeserve.labelling.answers import answer, settings_for
from safeserve.labelling.columns import predicted_labels
from safeserve.labelling.progress import Progress
from safeserve.labelling.texts import FileOptions, Input, Texts, Unusable, in_chunks
from safeserve.local.session import Session
from safeserve.tables.table import Wanted, listed

_USUAL_COLUMNS = ("label", "labels", "label_text", "category", "class", "intent")
Labels = tuple[str, ...]  # a row's, in order; one, unless the model is multi-label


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

    @property
    def right(self) -> NDArray[np.bool_]:
        return np.array([each == truth for each, truth in zip(self.predicted, self.truth, strict=True)])

    def indicators(self, rows: Sequence[Labels], labels: Sequence[str] = ()) -> NDArray[np.bool_]:
        """[rows, labels]: whether each row has each label."""
        return np.array([[label in row for label in labels or self.labels] for row in rows])


class Examples:
    def __init__(self, file: FileOptions, label_column: str | None) -> None:
        texts = Texts(file, task_names.CLASSIFICATION)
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
            multi_label = info.scoring == MULTI_LABEL
            truth = self._truth(info.labels, multi_label, source.name)
            scores, confidence = np.zeros((len(truth), len(info.labels))), np.zeros(len(truth))
            columns, predicted = {label: place for place, label in enumerate(info.labels)}, list[Labels]()
            progress = Progress(len(truth))
            for chunk in in_chunks(iter(self.inputs)):
                for reply in answer(session, chunk, {"top_k": None}):
                    if isinstance(reply, Unusable):
                        raise FatalError(
                            f"At {self.unit} {self.lines[len(predicted)]:,} of {self.path}, {reply.reason}"
                        )
                    scores[len(predicted), [columns[each["label"]] for each in reply]] = [
                        each["score"] for each in reply
                    ]
                    confidence[len(predicted)] = reply[0]["score"]
                    predicted.append(tuple(sorted(predicted_labels(reply))) if multi_label else (reply[0]["label"],))
                progress.show(len(predicted))
            status = session.status()
        about = {name: status[name] for name in ("model_version", "mode", "precision", "temperature", "threshold")}
        return Scored(
            {"model": source.name, **about},
            session.identity,
            info.labels,
            multi_label,
            scores,
            confidence,
            predicted,
            truth,
        )

    def _truth(self, labels: Sequence[str], multi_label: bool, model: str) -> list[Labels]:
        if not multi_label:  # To a multi-label model, an empty cell says that no label applies.
            self._drop_unlabelled()
        if not self.inputs:
            raise FatalError(f"{self.path} has no row with both a text and a label.")
        written = [_several(cell, labels) if multi_label else [_as_name(cell)] for cell in self._cells]
        counts = Counter(name for row in written for name in row)
        meant = _meanings(list(counts), labels)
        if unknown := [name for name, _ in counts.most_common() if meant[name] not in labels]:
            rows = sum(any(meant[name] not in labels for name in row) for row in written)
            cause = f"{rows:,} of {len(written):,} rows have a label that {model} lacks: {listed(unknown)}"
            if 2 * rows > len(written):
                raise FatalError(f"{cause}. Its labels are {listed(labels)}. Is --label-column the right one?")
            log.warning("%s; they count as wrong", cause)
        return [tuple(sorted({meant[name] for name in row})) for row in written]

    def _drop_unlabelled(self) -> None:
        kept = [place for place, cell in enumerate(self._cells) if _as_name(cell)]
        self.unusable += len(self._cells) - len(kept)
        self.lines, self.inputs = [self.lines[place] for place in kept], [self.inputs[place] for place in kept]
        self._cells = [self._cells[place] for place in kept]


def _as_name(cell: Any) -> str:
    """pandas writes whole numbers as 1.0 once a column has a gap."""
    return "" if cell is None else re.sub(r"^(\d+)\.0+$", r"\1", str(cell).strip())


def _several(cell: Any, labels: Sequence[str]) -> list[str]:
    """A list, as JSON or Python writes one, or names with commas, semicolons or bars between them."""
    if isinstance(cell, str) and cell not in labels:
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            cell = [name.strip(" '\"") for name in re.split("[,;|]", cell.strip("[] "))]
    items = cell if isinstance(cell, list) else [cell]
    if len(items) == len(labels) and all(type(item) in (int, float) and item in (0, 1) for item in items):
        return [label for label, item in zip(labels, items, strict=True) if item]  # as setfit is trained
    return list(filter(None, map(_as_name, items)))


def _meanings(names: list[str], labels: Sequence[str]) -> dict[str, str]:
    """Each name in the file as the model's label, where it is one but for its case, or else as it is."""
    folded = Counter(_as_name(label).casefold() for label in labels)
    known = {key: label for label in labels if folded[key := _as_name(label).casefold()] == 1}
    meant = {name: name if name in labels else known.get(name.casefold(), name) for name in names}
    numbers = all(name.isdecimal() and len(name) < 9 and int(name) < len(labels) for name in names)
    if names and numbers and not any(_as_name(label).isdecimal() for label in labels):
        log.warning("the labels are numbers, and are read as places among the model's labels: 0 is %r", labels[0])
        return {name: labels[int(name)] for name in names}
    return meant
