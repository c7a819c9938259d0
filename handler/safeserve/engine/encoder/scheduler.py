"""Fills each step from all waiting requests, and keeps one text's failure away from the others."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from safeserve.core.errors import Kind, NotFinite, RequestError
from safeserve.core.jobs import Chat, Embedding, Job, LabelScores, Prediction, Result, Text, cost, expect
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.diagnostics import catalogue
from safeserve.engine.encoder.long_pass import LONG_TEXT, LongPass
from safeserve.engine.encoder.runner import EncoderRunner, Vectors
from safeserve.engine.encoder.split_job import SplitJob, asks_for_pieces, past_limits
from safeserve.engine.heartbeat import Beat
from safeserve.engine.tasks.base import TokenizedInput
from safeserve.engine.tokens import token_lists
from safeserve.engine.tokens.tokenizer import Encoding
from safeserve.ipc.messages import StepResult

_TOKENIZE_TEXTS, _TOKENIZE_WINDOWED = 256, 16  # of each request, in a step
_TOKENIZE_SHARES = 4  # of all requests in a step, as so many times one request's share
_TOKENIZE_CHARACTERS = 200_000  # in a step
_STANDING = 1.0  # seconds that a request has waited
_TURN = 0.03  # seconds, after which a long text pauses
_SPLITTING_TURN = 0.01  # seconds of a step that go to finding pieces


Launch = Callable[[list[Encoding]], Callable[[], Vectors]]  # begins a run, whose result waits for it


@dataclass
class _Open:
    job: Job
    inputs: dict[int, TokenizedInput[EncoderOptions]] = field(default_factory=dict)  # by position, until answered
    tokenized: int = 0  # how many of its texts
    tokens: int = 0
    waiting: deque[tuple[int, int]] = field(default_factory=deque)  # a position, and one of its windows
    vectors: dict[int, dict[int, NDArray[Any]]] = field(default_factory=dict)
    answers: dict[int, Prediction] = field(default_factory=dict)
    answer_bytes: int = 0
    came_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.characters_left = sum(map(self.size, range(len(self.job.texts))))

    def size(self, position: int) -> int:
        return 1 + cost(self.job.texts[position], self.job.options[position])  # An empty text has to be tokenized too.


class _Item(NamedTuple):
    number: int
    request: _Open
    position: int
    window: int = 0

    @property
    def text(self) -> Text:
        text = self.request.job.texts[self.position]
        assert not isinstance(text, Chat)  # Only a generator's requests are parsed into chats.
        return text

    @property
    def tokens(self) -> Encoding:
        return self.request.inputs[self.position].windows[self.window]


_Queue = list[tuple[int, _Open]]


def _least_left(queue: _Queue) -> _Queue:
    """Once the queue stands, the newest goes first among equals, since its caller is likeliest to be there still."""
    oldest = min((request.came_at for _, request in queue), default=time.monotonic())
    direction = -1 if time.monotonic() - oldest > _STANDING else 1
    return sorted(queue, key=lambda pair: (len(pair[1].waiting), direction * pair[0]))


def _in_turn(queue: _Queue) -> _Queue:
    return queue


def _oldest(queue: _Queue) -> _Queue:
    return sorted(queue, key=lambda pair: pair[1].came_at)


_ORDERS = (_least_left, _in_turn, _least_left, _oldest)  # by turns, so that no kind of request starves


def _doubling(item: _Item) -> int:
    return len(item.tokens.ids).bit_length()


class EncoderScheduler:
    may_overflow = False

    def __init__(
        self,
        runner: EncoderRunner,
        beat: Beat,
        settings: Settings,
        launch: Launch | None = None,
        begin_long: Callable[[Encoding], LongPass] | None = None,
    ) -> None:
        """With `launch`, the next step is tokenized while the device works on this one.

        With `begin_long`, long texts and short ones take turns, and the long ones keep at least half of the time.
        """
        self._runner, self._launch, self._begin_long = runner, launch, begin_long
        self._long: deque[tuple[_Item, LongPass]] = deque()
        self._owed_to_long = 0.0  # seconds
        self._beat = beat
        self._orders = itertools.cycle(_ORDERS)
        self._long_orders: dict[int, Iterator[Callable[[_Queue], _Queue]]] = defaultdict(
            lambda: itertools.cycle(_ORDERS)
        )
        self.full_step_tokens: float | None = None
        self.shared_step_tokens: float | None = None  # A request that shares a step does not wait for the others.
        self.batch_tokens = runner.budget
        self._settings = settings
        self._open: dict[int, _Open] = {}
        self._done: dict[int, Result | RequestError] = {}
        self._split: dict[int, SplitJob] = {}  # Such a job's batches are open one at a time, under its number.
        self._splitting: deque[int] = deque()  # those whose pieces are still being found

    @property
    def idle(self) -> bool:
        return not self._open and not self._split

    def add(self, jobs: dict[int, Job]) -> None:
        for number, job in jobs.items():
            if asks_for_pieces(job):
                self._split[number] = SplitJob(job, self._runner.task, self._settings)
                self._splitting.appendleft(number)  # A small one is done in its first turn.
            else:
                self._open[number] = _Open(job)

    def cancel(self, number: int) -> None:
        self._split.pop(number, None)
        self._drop(number)

    def _drop(self, number: int) -> None:
        self._open.pop(number, None)
        for item, long_pass in [each for each in self._long if each[0].number == number]:
            self._long.remove((item, long_pass))
            long_pass.abandon()

    def list_tokens(self, job: Job) -> Result | RequestError:
        task = self._runner.task
        return token_lists.list_tokens(job, task.encoder.stock_tokenizer, task.prompts)

    def step(self) -> StepResult:
        self._find_pieces()
        if not self._launch or not any(request.waiting for request in self._open.values()):
            self._tokenize()
        self._start_long()
        items = [] if self._long and self._owed_to_long > 0 else self._fill()
        backlog, began = any(request.waiting for request in self._open.values()), time.monotonic()
        tokens: float = sum(len(item.tokens.ids) for item in items)
        if items:
            self._run(items)
            self._owed_to_long = time.monotonic() - began
        elif self._long:
            tokens = self._advance_long()
            self._owed_to_long -= time.monotonic() - began
        self.full_step_tokens = tokens if backlog else None
        for number in self._done.keys() & self._split.keys():
            self._go_on(number, self._split[number].after(self._done.pop(number)))
        done, self._done = self._done, {}
        return StepResult(done)

    def _find_pieces(self) -> None:
        until = time.monotonic() + _SPLITTING_TURN
        while self._splitting and time.monotonic() < until:
            if (number := self._splitting.popleft()) not in self._split:  # It was cancelled.
                continue
            if (first := self._split[number].find_pieces(until)) is None:
                self._splitting.append(number)
            else:
                self._go_on(number, first)

    def _go_on(self, number: int, following: Job | Result | RequestError) -> None:
        if isinstance(following, Job):
            self._open[number] = _Open(following, came_at=self._split[number].came_at)
        else:
            del self._split[number]
            self._done[number] = following

    def _advance_long(self) -> float:
        """Returns how many tokens' worth of work it did."""
        item, long_pass = self._long.popleft()
        length, before = len(item.tokens.ids), long_pass.progress
        long_pass.advance(_TURN)
        if long_pass.outcome.done():
            self._run([item], finished=long_pass.outcome.result)
        else:
            self._long.append((item, long_pass))
        return (long_pass.progress - before) * length

    def _close(self, number: int, outcome: Result | RequestError) -> None:
        if number in self._open:
            self._drop(number)
            self._done[number] = outcome

    def _tokenize(self) -> None:
        """A request is tokenized whole before any of it runs, so that a refusal costs no forward pass."""
        for options, items in self._next_to_tokenize().items():
            self._beat()
            for (number, request, position, _), tokenized in zip(
                items, self._tokenize_group(items, options), strict=True
            ):
                if isinstance(tokenized, RequestError):
                    index = None if tokenized.index is None else position
                    self._close(number, RequestError(tokenized.kind, tokenized.message, tokenized.got, index))
                    continue
                request.inputs[position] = tokenized
                request.characters_left -= request.size(position)
                request.tokenized += 1
                request.tokens += tokenized.tokens
                if refusal := past_limits(self._settings, request.tokens, 0):
                    self._close(number, refusal)
                elif request.tokenized == len(request.job.texts):  # Texts of like length pack with the least padding.
                    order = sorted(request.inputs.items(), key=lambda pair: len(pair[1].windows[0].ids))
                    request.waiting.extend((at, window) for at, each in order for window in range(len(each.windows)))

    def _next_to_tokenize(self) -> dict[EncoderOptions, list[_Item]]:
        """This step's texts, in groups that take one call to the tokenizer. The request with least left goes first."""
        groups: dict[EncoderOptions, list[_Item]] = {}
        texts, characters, share = 0, 0, _TOKENIZE_WINDOWED if self._runner.task.encoder.per_token else _TOKENIZE_TEXTS
        unfinished = [(number, request) for number, request in self._open.items() if request.characters_left]
        for number, request in sorted(unfinished, key=lambda pair: pair[1].characters_left):
            job = request.job
            for position in range(request.tokenized, min(len(job.texts), request.tokenized + share)):
                groups.setdefault(expect(EncoderOptions, job.options[position]), []).append(
                    _Item(number, request, position)
                )
                texts, characters = texts + 1, characters + request.size(position)
                if texts >= _TOKENIZE_SHARES * share or characters > _TOKENIZE_CHARACTERS:
                    return groups
        return groups

    def _tokenize_group(
        self, items: list[_Item], options: EncoderOptions
    ) -> Sequence[TokenizedInput[EncoderOptions] | RequestError]:
        try:
            return self._runner.task.tokenize([item.text for item in items], options)
        except Exception as error:
            if len(items) > 1:
                return [tokenized for item in items for tokenized in self._tokenize_group([item], options)]
            if isinstance(error, RequestError):
                return [error.with_traceback(None)]
            # A tokenizer's own message may quote the text.
            return [RequestError(Kind.MODEL_FAILED, f"made the tokenizer fail ({type(error).__name__}).", index=0)]

    def _start_long(self) -> None:
        """One text at a time for each doubling of the length, which bounds their memory."""
        if not self._begin_long:
            return
        queues: dict[int, _Queue] = defaultdict(list)
        for number, request in self._open.items():
            if request.waiting and self._is_long(item := self._next_of(number)):
                queues[_doubling(item)].append((number, request))
        for doubling in queues.keys() - {_doubling(item) for item, _ in self._long}:
            number, _ = next(self._long_orders[doubling])(queues[doubling])[0]
            item = self._take(number)
            self._long.append((item, self._begin_long(item.tokens)))

    def _fill(self) -> list[_Item]:
        """Windows up to the token budget."""
        items: list[_Item] = []
        room = self._runner.budget
        for number, request in next(self._orders)([pair for pair in self._open.items() if pair[1].waiting]):
            while request.waiting and not self._is_long(item := self._next_of(number)):
                room -= len(item.tokens.ids)
                if room < 0 and items:
                    return items
                items.append(self._take(number))
        return items

    def _is_long(self, item: _Item) -> bool:
        return self._begin_long is not None and len(item.tokens.ids) > LONG_TEXT

    def _next_of(self, number: int) -> _Item:
        return _Item(number, self._open[number], *self._open[number].waiting[0])

    def _take(self, number: int) -> _Item:
        item = self._next_of(number)
        item.request.waiting.popleft()
        self._open[number] = self._open.pop(number)  # Whoever gets a turn goes to the back.
        return item

    def _run(self, items: list[_Item], retry: bool = True, finished: Callable[[], Vectors] | None = None) -> None:
        """`finished` gives the vectors or raises, for a forward pass that has been made already."""
        try:
            self._finish(items, finished() if finished else self._forward([item.tokens for item in items]))
            return
        except Exception as error:
            out_of_memory = catalogue.is_out_of_memory(error)
            overflow = self.may_overflow and isinstance(error, FloatingPointError)
            # A fast mode gets no second chance: eager will show whether the fault was the mode's or the text's.
            excused = out_of_memory or overflow or isinstance(error, RequestError)
            if not self._runner.device.usable() or (self._runner.mode.compiled and not excused):
                raise
            if out_of_memory and len(items) == 1 and not retry:
                raise
            cause = catalogue.diagnose(catalogue.describe(error)).cause
            kind, message = Kind.MODEL_FAILED, f"made the model fail ({cause})."
            if isinstance(error, RequestError):
                kind, message = error.kind, error.message
        # Outside the handler, whose traceback would keep the failed step's tensors alive.
        self._runner.device.release_memory()
        self._beat()
        if len(items) > 1:
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                wanted = [item for item in half if item.number in self._open and item.position in item.request.inputs]
                if wanted:
                    self._run(wanted)
        elif overflow:
            self._close(items[0].number, NotFinite.at(items[0].position))
        elif retry:
            self._run(items, retry=False)
        else:
            self._close(items[0].number, RequestError(kind, message, index=items[0].position))

    def _forward(self, texts: list[Encoding]) -> Vectors:
        if self._launch is None:
            return self._runner(texts)
        wait = self._launch(texts)
        self._tokenize()
        return wait()

    def _finish(self, items: list[_Item], vectors: Vectors) -> None:
        """Answers each text whose last window has just run."""
        whole: dict[tuple[int, int], _Item] = {}
        for item, found in zip(items, vectors, strict=True):
            (windows := item.request.vectors.setdefault(item.position, {}))[item.window] = found
            if len(windows) == len(item.request.inputs[item.position].windows):
                whole[item.number, item.position] = item
        # A label costs least in a batch. An answer that goes through every token may take a second.
        groups = [[item] for item in whole.values()] if self._runner.task.encoder.per_token else [list(whole.values())]
        for group in groups:
            self._beat()
            if group := [item for item in group if item.number in self._open]:
                self._answer(group)

    def _answer(self, items: list[_Item]) -> None:
        answers = self._runner.task.finish(
            [item.request.inputs[item.position] for item in items],
            [[each for _, each in sorted(item.request.vectors[item.position].items())] for item in items],
        )
        for (number, request, position, _), answer in zip(items, answers, strict=True):
            del request.inputs[position], request.vectors[position]
            request.answers[position] = answer
            request.answer_bytes += _unforeseen_bytes(answer)
            if refusal := past_limits(self._settings, 0, request.answer_bytes):
                self._close(number, refusal)
            elif not request.inputs:
                self._close(
                    number, Result([request.answers[each] for each in range(request.tokenized)], request.tokens)
                )


def _unforeseen_bytes(prediction: Prediction) -> int:
    """The least that it adds to the reply. For labels and pooled vectors, that was checked before any work."""
    if isinstance(prediction, LabelScores):
        return len(repr(prediction.attributions)) // 2 if prediction.attributions else 0
    if isinstance(prediction, Embedding) and prediction.indices is not None:
        return len(prediction.indices) * len("0,0,0.0\n")
    if isinstance(prediction, Embedding):
        return prediction.vector.nbytes if prediction.vector.ndim > 1 else 0
    return len(repr(prediction[0])) // 2
