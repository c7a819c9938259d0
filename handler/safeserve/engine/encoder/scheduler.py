"""Fills each step from all waiting requests, and keeps one text's failure away from the others."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Answer, Job, Limits, Prediction, Result, cost
from safeserve.core.settings import Settings
from safeserve.diagnostics import catalogue
from safeserve.engine.encoder.runner import Runner
from safeserve.ipc.messages import Answers
from safeserve.models.tokenizer import Tokens
from safeserve.tasks.base import Reading

_TOKENIZE_TEXTS, _TOKENIZE_WINDOWED = 256, 16  # of each request, in a step
_TOKENIZE_SHARES = 4  # of all requests in a step, as so many times one request's share
_TOKENIZE_CHARACTERS = 200_000  # in a step


@dataclass
class _Open:
    job: Job
    readings: dict[int, Reading] = field(default_factory=dict)  # by position, until answered
    read: int = 0
    tokens: int = 0
    waiting: deque[tuple[int, int]] = field(default_factory=deque)  # a position, and one of its windows
    vectors: dict[int, dict[int, NDArray[Any]]] = field(default_factory=dict)
    answers: dict[int, Prediction | Answer] = field(default_factory=dict)
    answer_bytes: int = 0

    def __post_init__(self) -> None:
        self.unread_characters = sum(map(self.size, range(len(self.job.texts))))

    def size(self, position: int) -> int:
        return 1 + cost(self.job.texts[position], self.job.options[position])  # An empty text has to be read too.


class _Item(NamedTuple):
    number: int
    request: _Open
    position: int
    window: int = 0

    @property
    def tokens(self) -> Tokens:
        return self.request.readings[self.position].windows[self.window]


class Scheduler:
    def __init__(self, runner: Runner, eager: bool, beat: Callable[[], None], settings: Settings | None = None) -> None:
        self._runner = runner
        self._eager = eager
        self._beat = beat
        self._shortest_first = False
        self.full_step_tokens: float | None = None
        self._settings = settings or Settings()
        self._open: dict[int, _Open] = {}
        self._done: dict[int, Result | RequestError] = {}

    @property
    def idle(self) -> bool:
        return not self._open

    def add(self, jobs: dict[int, Job]) -> None:
        self._open.update((number, _Open(job)) for number, job in jobs.items())

    def cancel(self, number: int) -> None:
        self._open.pop(number, None)

    def step(self) -> Answers:
        self._tokenize()
        items = self._fill()
        backlog = any(request.waiting for request in self._open.values())
        self.full_step_tokens = sum(len(item.tokens.ids) for item in items) if backlog else None
        if items:
            self._run(items)
        done, self._done = self._done, {}
        return Answers(done)

    def _close(self, number: int, outcome: Result | RequestError) -> None:
        if self._open.pop(number, None):
            self._done[number] = outcome

    def _tokenize(self) -> None:
        """A request is tokenized whole before any of it runs, so that a refusal costs no forward pass."""
        most = self._settings.max_body_bytes + 4 * self._settings.max_texts  # as many as plain texts can have
        for options, items in self._unread().items():
            self._beat()
            for (number, request, position, _), reading in zip(items, self._read(items, options), strict=True):
                if isinstance(reading, RequestError):
                    index = None if reading.index is None else position
                    self._close(number, RequestError(reading.kind, reading.message, reading.got, index))
                    continue
                request.readings[position] = reading
                request.unread_characters -= request.size(position)
                request.read, request.tokens = request.read + 1, request.tokens + reading.tokens
                if request.tokens > most:
                    message = f"With its windows and pairs, the request has more than {most:,} tokens. Split it."
                    self._close(number, RequestError(Kind.TOO_LARGE, message))
                elif request.read == len(request.job.texts):  # Texts of like length pack with the least padding.
                    order = sorted(request.readings.items(), key=lambda pair: len(pair[1].windows[0].ids))
                    request.waiting.extend((at, window) for at, each in order for window in range(len(each.windows)))

    def _unread(self) -> dict[Limits, list[_Item]]:
        """This step's texts, in groups that take one call to the tokenizer. The request with least left goes first."""
        groups: dict[Limits, list[_Item]] = {}
        texts, characters, share = 0, 0, _TOKENIZE_WINDOWED if self._runner.task.per_token else _TOKENIZE_TEXTS
        unread = [(number, request) for number, request in self._open.items() if request.unread_characters]
        for number, request in sorted(unread, key=lambda pair: pair[1].unread_characters):
            job = request.job
            for position in range(request.read, min(len(job.texts), request.read + share)):
                groups.setdefault(job.options[position], []).append(_Item(number, request, position))
                texts, characters = texts + 1, characters + request.size(position)
                if texts >= _TOKENIZE_SHARES * share or characters > _TOKENIZE_CHARACTERS:
                    return groups
        return groups

    def _read(self, items: list[_Item], options: Limits) -> list[Reading | RequestError]:
        try:
            return self._runner.task.read([item.request.job.texts[item.position] for item in items], options)
        except Exception as error:
            if len(items) > 1:
                return [reading for item in items for reading in self._read([item], options)]
            if isinstance(error, RequestError):
                return [error.with_traceback(None)]
            # A tokenizer's own message may quote the text.
            return [RequestError(Kind.MODEL_FAILED, f"made the tokenizer fail ({type(error).__name__}).", index=0)]

    def _fill(self) -> list[_Item]:
        """Windows up to the token budget.

        Every other step takes one from each request in turn, so that none starves. The steps between go to the requests
        that have least left. Under overload, turns alone would have all the requests time out together.
        """
        items: list[_Item] = []
        room = self._runner.packer.budget
        ready = [(number, request) for number, request in self._open.items() if request.waiting]
        self._shortest_first = not self._shortest_first
        turns = deque(sorted(ready, key=lambda pair: len(pair[1].waiting)) if self._shortest_first else ready)
        while turns:
            number, request = turns.popleft()
            item = _Item(number, request, *request.waiting[0])
            if (room := room - len(item.tokens.ids)) < 0 and items:
                break
            items.append(item)
            request.waiting.popleft()
            if request.waiting:
                turns.insert(0 if self._shortest_first else len(turns), (number, request))
        for number in dict.fromkeys(item.number for item in items):  # Whoever got a turn goes to the back.
            self._open[number] = self._open.pop(number)
        return items

    def _run(self, items: list[_Item], retry: bool = True) -> None:
        try:
            self._finish(items, self._runner([item.tokens for item in items]))
            return
        except Exception as error:
            out_of_memory = catalogue.is_out_of_memory(error)
            # A fast mode gets no second chance: eager will show whether the fault was the mode's or the text's.
            if not self._runner.device.usable() or not (out_of_memory or self._eager):
                raise
            if out_of_memory and len(items) == 1 and not retry:
                raise
            cause = catalogue.diagnose(catalogue.describe(error)).cause
        # Outside the handler, whose traceback would keep the failed step's tensors alive.
        self._runner.device.release_memory()
        self._beat()
        if len(items) > 1:
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                if half := [
                    item for item in half if item.number in self._open and item.position in item.request.readings
                ]:
                    self._run(half)
        elif retry:
            self._run(items, retry=False)
        else:
            message = f"made the model fail ({cause})."
            self._close(items[0].number, RequestError(Kind.MODEL_FAILED, message, index=items[0].position))

    def _finish(self, items: list[_Item], vectors: list[NDArray[Any]]) -> None:
        """Answers each text whose last window has just run."""
        whole: dict[tuple[int, int], _Item] = {}
        for item, found in zip(items, vectors, strict=True):
            (windows := item.request.vectors.setdefault(item.position, {}))[item.window] = found
            if len(windows) == len(item.request.readings[item.position].windows):
                whole[item.number, item.position] = item
        # A label costs least in a batch. An answer that goes through every token may take a second.
        for group in [[item] for item in whole.values()] if self._runner.task.per_token else [list(whole.values())]:
            self._beat()
            if group := [item for item in group if item.number in self._open]:
                self._answer(group)

    def _answer(self, items: list[_Item]) -> None:
        answers = self._runner.task.finish(
            [item.request.readings[item.position] for item in items],
            [[each for _, each in sorted(item.request.vectors[item.position].items())] for item in items],
        )
        for (number, request, position, _), answer in zip(items, answers, strict=True):
            del request.readings[position], request.vectors[position]
            request.answers[position] = answer
            request.answer_bytes += _unforeseen_bytes(answer)
            if request.answer_bytes > (most := self._settings.max_reply_bytes):
                message = f"The reply would have more than {most:,} bytes (max_reply_bytes). Send fewer texts."
                self._close(number, RequestError(Kind.TOO_LARGE, message))
            elif not request.readings:
                self._close(number, Result([request.answers[each] for each in range(request.read)], request.tokens))


def _unforeseen_bytes(answer: Prediction | Answer) -> int:
    """The least that it adds to the reply. For labels and pooled vectors, that was checked before any work."""
    if isinstance(answer, Prediction):
        return 0
    value = answer.value
    return len(repr(value)) // 2 if isinstance(value, list) else value.nbytes * (value.ndim > 1)
