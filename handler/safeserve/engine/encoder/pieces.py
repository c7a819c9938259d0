"""Finds the pieces of a text: its paragraphs or sentences, and windows over any that is too long for the model.

The task itself says whether a piece fits, so prompts, queries and any kind of tokenizer are all accounted for.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

from safeserve.core import breaks
from safeserve.core.breaks import Span
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.options import ClassifyOptions, EncoderOptions, RankOptions, ZeroShotOptions
from safeserve.engine.encoder.base import TokenizingEncoder
from safeserve.engine.tasks.base import Task, TokenizedInput

_FINDERS = {"paragraph": breaks.paragraphs, "sentence": breaks.sentences}
_CHARACTERS_PER_TOKEN = 4  # a first guess at a window's size
_MOST_CHARACTERS_PER_TOKEN = 64  # White space and unknown words have few tokens, and still take time to read.
_SLACK = 16  # A window may fall short of the longest one by a sixteenth, which saves half of the trials.
_OVERLAP = 4  # Neighbours share a quarter, so a sentence of that length lies whole in one of them.
_UP_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)
_START_OF_WORD = re.compile(r"(?<=\s)\S")
_VISIBLE = re.compile(r"\S")


def with_piece(text: Text, span: Span, options: EncoderOptions) -> Text:
    """The input, with one piece in place of the text that is split."""
    piece = options.text_to_split(text)[slice(*span)]
    if isinstance(text, str):
        return piece
    return (piece, text[1]) if options.splits_first else (text[0], piece)


class PieceFinder:
    """For one input."""

    def __init__(self, task: Task[Any], text: Text, options: EncoderOptions, max_windows: int) -> None:
        self._task, self._input, self._options, self._max_windows = task, text, options, max_windows
        self._text = options.text_to_split(text)
        self._trial = self._cheapest(options.for_a_piece())
        self._size = _CHARACTERS_PER_TOKEN * min(options.max_tokens or 2**30, task.encoder.max_tokens)
        self.truncated = False  # by the caller's own limits for a document

    def __iter__(self) -> Iterator[Span]:
        """Little work lies between two of them. Raises RequestError."""
        text, options, most = self._text, self._options, None
        if isinstance(options, RankOptions):
            text, most = self._first_tokens(options.max_tokens_per_doc), options.max_chunks_per_doc
            self.truncated = text != self._text
        found = _FINDERS[options.split](text) if options.split in _FINDERS else ()
        parts = list(itertools.islice(found, self._max_windows + 1)) or [(0, len(text))]
        if len(parts) > self._max_windows and (most is None or most > self._max_windows):
            raise self._too_many()
        for count, span in enumerate(span for part in parts for span in self._windows(*part)):
            if count == most:
                self.truncated = True
                return
            if count == self._max_windows:
                raise self._too_many()
            yield span

    def _too_many(self) -> RequestError:
        message = f"has more than {self._max_windows:,} pieces (max_windows). Send less of it, or choose a wider split."
        return RequestError(Kind.TOO_LARGE, message, index=0)

    def _windows(self, start: int, end: int) -> Iterator[Span]:
        if self._fits(start, end):
            yield start, end
            return
        reached = start
        while unread := _VISIBLE.search(self._text, reached, end):
            stop = self._end_of_window(start, end)
            if stop <= unread.start() and start < unread.start():  # It holds nothing new.
                start = unread.start()
                continue
            yield start, stop
            start, reached = stop - (stop - start) // _OVERLAP, stop
            if word := _START_OF_WORD.search(self._text, start, stop):
                start = word.start()

    def _end_of_window(self, start: int, end: int) -> int:
        """By bisection on its size, from that of the window before."""
        fitting, stop = 0, start
        too_large = 1 + min(end - start, _MOST_CHARACTERS_PER_TOKEN * self._task.encoder.max_tokens)
        size = min(self._size, too_large - 1)
        while size > fitting:
            candidate = end if start + size == end else self._end_of_word(start, size)
            if self._fits(start, candidate):
                fitting, stop = size, candidate
            else:
                too_large = size
            if too_large - fitting <= fitting // _SLACK:
                break
            size = min(2 * size, too_large - 1) if fitting == size < too_large // 2 else (fitting + too_large) // 2
        if not fitting:
            message = "has a query, prompt or label that leaves the model no room for the text. Shorten that."
            raise RequestError(Kind.TEXT_TOO_LONG, message, index=0)
        self._size = fitting
        return stop

    def _end_of_word(self, start: int, size: int) -> int:
        """The last one within this size. Chinese has no spaces, and may be cut anywhere."""
        words = _UP_TO_LAST_WORD.match(self._text, start + size // 2, start + size + 1)
        return words.end() if words else start + size

    def _fits(self, start: int, end: int) -> bool:
        try:
            self._tokenize(with_piece(self._input, (start, end), self._options), self._trial)
        except RequestError as error:
            if error.kind is Kind.TEXT_TOO_LONG:
                return False
            raise
        return True

    def _tokenize(self, text: Text, options: EncoderOptions) -> TokenizedInput[EncoderOptions]:
        [tokenized] = self._task.tokenize([text], options)
        if isinstance(tokenized, RequestError):
            raise tokenized
        return tokenized

    def _cheapest(self, options: EncoderOptions) -> EncoderOptions:
        """Options under which a piece is tokenized only once, and fits only if it does under these."""
        if isinstance(options, ClassifyOptions):
            return dataclasses.replace(options, attributions=False)
        if isinstance(options, ZeroShotOptions):
            lengths = [len(window.ids) for window in self._tokenize("a", options).windows]
            longest = options.candidate_labels[lengths.index(max(lengths))]
            return dataclasses.replace(options, candidate_labels=(longest,))
        return options

    def _first_tokens(self, most: int | None) -> str:
        text, encoder = self._text, self._task.encoder
        if most is None or len(text.encode()) < most:  # No token is shorter than a byte.
            return text
        if not isinstance(encoder, TokenizingEncoder) or not encoder.tokenizer.stock.is_fast:
            message = "This model does not show where its tokens end. Send split in place of max_tokens_per_doc."
            raise RequestError(Kind.INVALID_PARAMETER, message)
        part = encoder.tokenizer.part(text, most, "right")
        offsets = encoder.tokenizer.stock([part], add_special_tokens=False, verbose=False).encodings[0].offsets
        return text[: offsets[most - 1][1]] if len(offsets) > most else text
