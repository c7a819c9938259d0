"""Extractive question answering: the likeliest span of a context, scored as transformers 4's pipeline scores it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import (
    AnswerSpans,
    Span,
    Text,
    expect,
)
from safeserve.core.options import EncoderOptions, QuestionOptions
from safeserve.engine.tasks.base import TRIAL, TokenizedInput, round_score, softmax
from safeserve.engine.tasks.per_token import PerTokenTask
from safeserve.engine.tokens import windows

_WINDOW, _OVERLAP, _QUESTION = 384, 128, 64  # tokens, as such models are trained


@dataclass(frozen=True)
class _Question(TokenizedInput[QuestionOptions]):
    context: str
    covered: windows.WindowedText
    spans: list[range]  # each window's tokens


class QuestionAnswering(PerTokenTask[_Question]):
    pairs = True
    trial = ((TRIAL, "It is."), QuestionOptions())

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return softmax(vectors, axis=0)

    def tokenize_one(self, text: Text, options: EncoderOptions) -> _Question:
        (question, context), options = expect(tuple, text), expect(QuestionOptions, options)
        limit = min(self.tokenizer.limit(options, pair=True), options.max_tokens or _WINDOW)
        question, cut = self._question(question, limit, options)
        covered = windows.cover(self.tokenizer, context, limit * self.most_windows, question)
        if not covered or not question.strip():
            raise RequestError(Kind.INVALID_INPUT, f"has an empty {'question' if covered else 'context'}.", index=0)
        if (room := covered.room(limit)) < 1:
            raise RequestError(Kind.TEXT_TOO_LONG, "has a question that fills the window. Raise max_seq_len.", index=0)
        overlap = min(_OVERLAP, limit // 2, room * 3 // 4) if options.doc_stride is None else options.doc_stride
        spans = covered.spans(limit, overlap, "doc_stride", self.most_windows)
        encodings = [covered.window(span)._replace(truncated=cut) for span in spans]
        return _Question(options, encodings, context, covered, spans)

    def _question(self, question: str, limit: int, options: QuestionOptions) -> tuple[str, bool]:
        """A question may take half of a window. A longer one is cut to the usual length."""
        most = min(options.max_question_len or limit, limit // 2)
        if self.tokenizer.count(question, most) <= most:
            return question, False
        if not options.truncate:
            message = f"has a question of more than {most:,} tokens. Shorten it, or set truncate to true."
            raise RequestError(Kind.TEXT_TOO_LONG, message, index=0)
        kept = most if options.max_question_len else min(most, _QUESTION)
        return question[: windows.cover(self.tokenizer, question, most).offsets[kept - 1, 1]], True

    def predict(self, tokenized: _Question, logits: list[NDArray[Any]]) -> AnswerSpans:
        covered, spans, options, context = tokenized.covered, tokenized.spans, tokenized.options, tokenized.context
        found: dict[str, Span] = {}
        unanswerable = 1.0
        for span, tokens, window in zip(spans, tokenized.windows, logits, strict=True):
            # The classification token competes with the context's, and stands for "no answer".
            marks = np.flatnonzero(np.array(tokens.ids) == self.tokenizer.stock.cls_token_id)
            own = np.arange(len(span)) + covered.first
            chances = softmax(window[np.concatenate([own, np.setdiff1d(marks, own)])], axis=0)
            unanswerable = min(unanswerable, float(chances[len(span) :][:1].prod(axis=1).sum()))
            for first, last, score in _best_spans(chances[: len(span)], options):
                start, end = _characters(covered, span, span[first], span[last], options.align_to_words)
                answer = Span(score=0.0, start=start, end=end, answer=context[start:end])
                found.setdefault(context[start:end].lower(), answer)["score"] += score
        answers = list(found.values())
        if options.handle_impossible_answer:
            answers.append({"score": unanswerable, "start": 0, "end": 0, "answer": ""})
        answers.sort(key=lambda each: -each["score"])
        for answer in answers:
            answer["score"] = round_score(answer["score"])
        return AnswerSpans(answers[: options.top_k], tokenized.truncated)


def _best_spans(chances: NDArray[Any], options: QuestionOptions) -> Iterator[tuple[int, int, float]]:
    """Several spans of tokens can be one span of words, so more are taken than are asked for."""
    count, longest = len(chances), min(options.max_answer_len, len(chances))
    firsts, extra = np.nonzero(np.arange(count)[:, None] + np.arange(longest) < count)
    scores = chances[firsts, 0] * chances[firsts + extra, 1]
    wanted = 2 * options.top_k + 10 if options.align_to_words else options.top_k
    for best in np.argsort(-scores, kind="stable")[:wanted]:
        yield int(firsts[best]), int(firsts[best] + extra[best]), float(scores[best])


def _characters(
    covered: windows.WindowedText, span: range, first: int, last: int, whole_words: bool
) -> tuple[int, int]:
    while whole_words and first > span.start and covered.words[first - 1] == covered.words[first]:
        first -= 1
    while whole_words and last + 1 < span.stop and covered.words[last + 1] == covered.words[last]:
        last += 1
    return int(covered.offsets[first, 0]), int(covered.offsets[last, 1])
