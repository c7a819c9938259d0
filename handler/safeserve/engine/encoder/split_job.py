"""A job whose texts are read in pieces. The pieces run as ordinary texts, a batch at a time, and are then merged."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safeserve.core.breaks import Span
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Chat, Embedding, Job, LabelScores, Pieces, Prediction, Result, Text, expect
from safeserve.core.options import EncoderOptions, ZeroShotOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.pieces import PieceFinder, with_piece
from safeserve.engine.tasks.base import Task

_BATCH = 256  # pieces. No more of their answers are held at once, unless one text has more.
_LEAST_LABEL_BYTES = len(",0.0")


class _Text(NamedTuple):
    position: int
    whole: Text
    options: EncoderOptions
    spans: list[Span]  # none for a text that is not split, on another line of the same request
    truncated: bool

    @property
    def pieces(self) -> list[Text]:
        return [with_piece(self.whole, span, self.options) for span in self.spans] or [self.whole]


def asks_for_pieces(job: Job) -> bool:
    return any(isinstance(options, EncoderOptions) and options.split for options in job.options)


class SplitJob:
    def __init__(self, job: Job, task: Task[Any], settings: Settings) -> None:
        self._task, self._settings = task, settings
        self._finding = self._find(job)
        self._waiting: deque[_Text] = deque()
        self._running: list[_Text] = []
        self._answers: list[Prediction] = []
        self._tokens = self._answer_bytes = 0
        self.came_at = time.monotonic()

    def find_pieces(self, until: float) -> Job | RequestError | None:
        """The first batch, or None if time ran out. All pieces are found first, so a refusal costs no forward pass."""
        try:
            for _ in self._finding:
                if time.monotonic() >= until:
                    return None
        except RequestError as error:
            return _about(error, len(self._waiting))
        except Exception as error:  # A tokenizer's own message may quote the text.
            message = f"made the tokenizer fail ({type(error).__name__})."
            return RequestError(Kind.MODEL_FAILED, message, index=len(self._waiting))
        return self._next_batch()

    def after(self, batch: Result | RequestError) -> Job | Result | RequestError:
        """The next batch, or the whole job's outcome."""
        if isinstance(batch, RequestError):
            positions = [text.position for text in self._running for _ in text.pieces]
            return _about(batch, positions[batch.index or 0])
        remaining = iter(batch.predictions)
        for text in self._running:
            self._answers.append(self._answer(text, [next(remaining) for _ in text.pieces]))
        self._tokens += batch.input_tokens
        if refusal := past_limits(self._settings, self._tokens, self._answer_bytes):
            return refusal
        return self._next_batch() if self._waiting else Result(self._answers, self._tokens)

    def _find(self, job: Job) -> Iterator[None]:
        """Pauses after each piece."""
        passes, most = 0, self._settings.max_texts
        for position, (whole, given) in enumerate(zip(job.texts, job.options, strict=True)):
            assert not isinstance(whole, Chat)
            options, spans, truncated = expect(EncoderOptions, given), [], False
            if options.split:
                finder = PieceFinder(self._task, whole, options, self._settings.max_windows)
                for span in finder:
                    spans.append(span)
                    yield
                truncated = finder.truncated
            passes += len(spans) * (len(options.candidate_labels) if isinstance(options, ZeroShotOptions) else 1)
            if passes > most:
                raise RequestError(Kind.TOO_LARGE, f"The request has more than {most:,} pieces (max_texts). Split it.")
            self._waiting.append(_Text(position, whole, options, spans, truncated))

    def _next_batch(self) -> Job:
        self._running = []
        texts: list[Text] = []
        options: list[EncoderOptions] = []
        while self._waiting and len(texts) < _BATCH:
            self._running.append(text := self._waiting.popleft())
            texts += text.pieces
            options += [text.options.for_a_piece()] * len(text.spans) or [text.options]
        return Job(texts, options)

    def _answer(self, text: _Text, found: Sequence[Prediction]) -> Prediction:
        if not text.spans:
            return found[0]
        if text.options.merge != "none":
            return self._task.merge(found, text.spans, text.options)._replace(truncated=text.truncated)
        pieces = [self._task.merge([each], [span], text.options) for each, span in zip(found, text.spans, strict=True)]
        self._answer_bytes += sum(map(_least_bytes, pieces))
        return Pieces([each._replace(truncated=text.truncated) for each in pieces], text.spans, text.truncated)


def past_limits(settings: Settings, tokens: int, answer_bytes: int) -> RequestError | None:
    if tokens > (most := settings.max_body_bytes + 4 * settings.max_texts):  # as many as plain texts can have
        message = f"With its windows and pairs, the request has more than {most:,} tokens. Split it."
        return RequestError(Kind.TOO_LARGE, message)
    if answer_bytes > (most := settings.max_reply_bytes):
        message = f"The reply would have more than {most:,} bytes (max_reply_bytes). Send fewer texts."
        return RequestError(Kind.TOO_LARGE, message)
    return None


def _least_bytes(piece: LabelScores | Embedding) -> int:
    if isinstance(piece, Embedding):
        return piece.vector.nbytes
    return sum(len(label) + _LEAST_LABEL_BYTES for label, _ in piece.scores)


def _about(error: RequestError, position: int) -> RequestError:
    return type(error)(error.kind, error.message, error.got, None if error.index is None else position)
