"""Token classification: a label for each token, grouped into words and entities as transformers' pipeline does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import RequestError
from safeserve.core.jobs import (
    Entities,
    Entity,
    Text,
    TokenLabels,
    expect,
)
from safeserve.core.options import EncoderOptions, EntityOptions
from safeserve.engine.tasks.base import TRIAL, TokenizedInput, in_one_window, round_score, softmax
from safeserve.engine.tasks.per_token import PerTokenTask
from safeserve.engine.tokens import windows


class _Piece(NamedTuple):
    """A token, or a word."""

    text: str
    start: int
    end: int
    scores: NDArray[Any]
    place: int
    continues: bool  # the word of the token before it


@dataclass(frozen=True)
class _Windowed(TokenizedInput[EntityOptions]):
    text: str
    covered: windows.WindowedText
    spans: list[range]  # each window's tokens


class TokenClassification(PerTokenTask[TokenizedInput[EntityOptions]]):
    trial = (TRIAL, EntityOptions())

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return softmax(vectors)

    def tokenize_one(self, text: Text, options: EncoderOptions) -> TokenizedInput[EntityOptions]:
        text, options = expect(str, text), expect(EntityOptions, options)
        if options.bare:
            [tokenized] = in_one_window(self.encoder, [text], options)
            if isinstance(tokenized, RequestError):
                raise tokenized
            return tokenized
        limit = self.tokenizer.limit(options)
        covered = windows.cover(self.tokenizer, text, limit * self.most_windows)
        overlap = min(limit // 4, covered.room(limit) - 1) if options.stride is None else options.stride
        spans = covered.spans(limit, overlap, "stride", self.most_windows)
        return _Windowed(options, list(map(covered.window, spans)), text, covered, spans)

    def predict(self, tokenized: TokenizedInput[EntityOptions], logits: list[NDArray[Any]]) -> Entities | TokenLabels:
        if not isinstance(tokenized, _Windowed):
            tokens = self.tokenizer.stock.convert_ids_to_tokens(tokenized.windows[0].ids)
            labels = [self.labels[best] for best in logits[0].argmax(axis=1)]
            return TokenLabels(list(zip(tokens, labels, strict=True)), tokenized.truncated)
        covered, strategy = tokenized.covered, tokenized.options.aggregation_strategy
        found, ignored = [], set(tokenized.options.ignore_labels)
        for span, window in zip(tokenized.spans, logits, strict=True):
            pieces = list(self._tokens(tokenized.text, covered, span, softmax(window[covered.first :])))
            if strategy == "none":
                entities = list(map(self._token_entity, pieces))
            else:
                entities = self._groups(pieces if strategy == "simple" else self._words(pieces, strategy))
            found += [each for each in entities if each.get("entity", each.get("entity_group")) not in ignored]
        return Entities(found if len(tokenized.spans) == 1 else _without_overlaps(found), tokenized.truncated)

    def _tokens(self, text: str, covered: windows.WindowedText, span: range, scores: NDArray[Any]) -> Iterator[_Piece]:
        tokenizer, first = self.tokenizer.stock, covered.first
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

    def _groups(self, pieces: list[_Piece]) -> list[Entity]:
        labels = list(map(self._label, pieces))
        tags = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
        begins = [label.startswith("B-") or tags[place] != tags[place - 1] for place, label in enumerate(labels)]
        return list(map(self._group_entity, _runs(pieces, begins)))

    def _token_entity(self, token: _Piece) -> Entity:
        label, score = self._label(token), round_score(float(token.scores.max()))
        return Entity(entity=label, score=score, word=token.text, start=token.start, end=token.end, index=token.place)

    def _group_entity(self, run: list[_Piece]) -> Entity:
        label = self._label(run[0]).split("-", 1)[-1]
        score = round_score(sum(float(each.scores.max()) for each in run) / len(run))
        return Entity(entity_group=label, score=score, word=self._joined(run), start=run[0].start, end=run[-1].end)

    def _label(self, piece: _Piece) -> str:
        return self.labels[int(piece.scores.argmax())]

    def _joined(self, run: list[_Piece]) -> str:
        return self.tokenizer.stock.convert_tokens_to_string([each.text for each in run])


def _runs(pieces: list[_Piece], begins: list[bool]) -> list[list[_Piece]]:
    runs: list[list[_Piece]] = []
    for piece, new in zip(pieces, begins, strict=True):
        if new or not runs:
            runs.append([])
        runs[-1].append(piece)
    return runs


def _without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Where two windows both found something, the longer stays, and then the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: (each["start"], each.get("index", 0))):
        last = kept[-1] if kept else None
        if last and (last["index"] == entity["index"] if "index" in last else entity["start"] < last["end"]):
            kept[-1] = max(last, entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept
