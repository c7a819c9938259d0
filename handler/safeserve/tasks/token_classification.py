"""Token classification: a label for each token, grouped into words and entities as transformers' pipeline does."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import RequestError
from safeserve.core.jobs import Tagging
from safeserve.models import windows
from safeserve.tasks.base import TRIAL, Reading, plain, softmax
from safeserve.tasks.transformers_task import PerToken


class _Piece(NamedTuple):
    """A token, or a word."""

    text: str
    start: int
    end: int
    scores: NDArray[Any]
    place: int
    continues: bool  # the word of the token before it


class TokenClassification(PerToken):
    trial = (TRIAL, Tagging())

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return softmax(vectors)

    def read_one(self, text: str, options: Tagging) -> Reading:
        if options.bare:
            [tokens] = self.prepare([text], options)
            if isinstance(tokens, RequestError):
                raise tokens
            return Reading(text, options, [tokens])
        limit = self.prepare.limit(options)
        covered = windows.cover(self.prepare, text, limit * self.most_windows)
        overlap = min(limit // 4, covered.room(limit) - 1) if options.stride is None else options.stride
        spans = covered.spans(limit, overlap, "stride", self.most_windows)
        return Reading(text, options, list(map(covered.window, spans)), (covered, spans))

    def answer(self, reading: Reading, logits: list[NDArray[Any]]) -> list[Any]:
        if reading.options.bare:
            tokens = self.prepare.stock.convert_ids_to_tokens(reading.windows[0].ids)
            return [[token, self.labels[best]] for token, best in zip(tokens, logits[0].argmax(axis=1), strict=True)]
        (covered, spans), strategy = reading.notes, reading.options.aggregation_strategy
        found, ignored = [], set(reading.options.ignore_labels)
        for span, window in zip(spans, logits, strict=True):
            pieces = list(self._tokens(reading.text, covered, span, softmax(window[covered.first :])))
            if strategy == "none":
                entities = [
                    self._entity([each], "entity", self._label(each)) | {"index": each.place} for each in pieces
                ]
            else:
                entities = self._groups(pieces if strategy == "simple" else self._words(pieces, strategy))
            found += [each for each in entities if each.get("entity", each.get("entity_group")) not in ignored]
        return found if len(spans) == 1 else _without_overlaps(found)

    def _tokens(self, text: str, covered: windows.Covered, span: range, scores: NDArray[Any]) -> Iterator[_Piece]:
        tokenizer, first = self.prepare.stock, covered.first
        marks_continuations = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        ids = covered.whole.ids[first + span.start : first + span.stop]
        names, offsets = tokenizer.convert_ids_to_tokens(ids), covered.offsets[span.start : span.stop].tolist()
        unknown = tokenizer.unk_token_id
        for place, id_, name, (start, end), row in zip(span, ids, names, offsets, scores, strict=False):
            if id_ == unknown:
                name, continues = text[start:end], False
            elif marks_continuations:
                continues = len(name) != end - start
            else:
                continues = start > 0 and " " not in text[start - 1 : start + 1]
            yield _Piece(name, start, end, row, first + place, continues)

    def _words(self, tokens: list[_Piece], strategy: str) -> list[_Piece]:
        words = []
        for run in _runs(tokens, [not each.continues for each in tokens]):
            rows = np.stack([each.scores for each in run])
            scores = {"first": rows[0], "max": rows[rows.max(axis=1).argmax()], "average": rows.mean(axis=0)}[strategy]
            words.append(run[0]._replace(text=self._joined(run), end=run[-1].end, scores=scores))
        return words

    def _groups(self, pieces: list[_Piece]) -> list[dict[str, Any]]:
        labels = list(map(self._label, pieces))
        tags = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
        begins = [label.startswith("B-") or tags[place] != tags[place - 1] for place, label in enumerate(labels)]
        return [
            self._entity(run, "entity_group", self._label(run[0]).split("-", 1)[-1]) for run in _runs(pieces, begins)
        ]

    def _entity(self, run: list[_Piece], key: str, label: str) -> dict[str, Any]:
        score = plain(sum(float(each.scores.max()) for each in run) / len(run))
        word = run[0].text if key == "entity" else self._joined(run)
        return {key: label, "score": score, "word": word, "start": run[0].start, "end": run[-1].end}

    def _label(self, piece: _Piece) -> str:
        return self.labels[int(piece.scores.argmax())]

    def _joined(self, run: list[_Piece]) -> str:
        return self.prepare.stock.convert_tokens_to_string([each.text for each in run])


def _runs(pieces: list[_Piece], begins: list[bool]) -> list[list[_Piece]]:
    runs: list[list[_Piece]] = []
    for piece, new in zip(pieces, begins, strict=True):
        if new or not runs:
            runs.append([])
        runs[-1].append(piece)
    return runs


def _without_overlaps(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where two windows both found something, the longer stays, and then the surer."""
    kept: list[dict[str, Any]] = []
    for entity in sorted(entities, key=lambda each: (each["start"], each.get("index", 0))):
        last = kept[-1] if kept else None
        if last and (last["index"] == entity["index"] if "index" in last else entity["start"] < last["end"]):
            kept[-1] = max(last, entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept
