"""Fills each step from all waiting requests, and keeps one text's failure away from the others."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from safeserve.core.errors import Kind, RequestError
from safeserve.core.protocol import Answers
from safeserve.core.requests import Job, Options, Prediction, Result
from safeserve.diagnostics import catalogue
from safeserve.engine.encoder.runner import Runner
from safeserve.tasks.tokenizing import Tokens

_TOKENIZE_TEXTS = 256  # at a time, between two beats
_TOKENIZE_CHARACTERS = 200_000


@dataclass
class _Open:
    job: Job
    tokens: list[Tokens] = field(default_factory=list)
    waiting: deque[int] = field(default_factory=deque)
    predictions: dict[int, Prediction] = field(default_factory=dict)


class _Item(NamedTuple):
    number: int
    request: _Open
    position: int


class Scheduler:
    def __init__(self, runner: Runner, eager: bool, beat: Callable[[], None]) -> None:
        self._runner = runner
        self._eager = eager
        self._beat = beat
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
        if items := self._fill():
            self._run(items)
        done, self._done = self._done, {}
        return Answers(done)

    def _close(self, number: int, outcome: Result | RequestError) -> None:
        if self._open.pop(number, None):
            self._done[number] = outcome

    def _tokenize(self) -> None:
        """A request is tokenized whole before any of it runs, so that a refusal costs no forward pass."""
        by_options: dict[Options, list[_Item]] = {}
        for number, request in self._open.items():
            texts, first, characters = request.job.texts, len(request.tokens), 0
            for position in range(first, min(len(texts), first + _TOKENIZE_TEXTS)):
                by_options.setdefault(request.job.options[position], []).append(_Item(number, request, position))
                request.tokens.append(Tokens([], None))
                if (characters := characters + len(texts[position])) > _TOKENIZE_CHARACTERS:
                    break
        for options, items in by_options.items():
            for (number, request, position), tokens in zip(items, self._prepare(items, options), strict=True):
                if isinstance(tokens, RequestError):
                    index = None if tokens.index is None else position
                    self._close(number, RequestError(tokens.kind, tokens.message, tokens.got, index))
                else:
                    request.tokens[position] = tokens
        for request in {item.number: item.request for items in by_options.values() for item in items}.values():
            if len(request.tokens) == len(request.job.texts):  # Texts of like length pack with the least padding.
                lengths = [len(tokens.ids) for tokens in request.tokens]
                request.waiting.extend(sorted(range(len(lengths)), key=lengths.__getitem__))

    def _prepare(self, items: list[_Item], options: Options) -> list[Tokens | RequestError]:
        task = self._runner.task
        if options.function and options.function not in task.functions:
            message = "function_to_apply does not apply to SetFit, whose head gives its own scores. Leave it out."
            return [RequestError(Kind.INVALID_PARAMETER, message)] * len(items)
        try:
            return task.prepare([item.request.job.texts[item.position] for item in items], options)
        except Exception as error:
            if len(items) > 1:
                return [tokens for item in items for tokens in self._prepare([item], options)]
            # A tokenizer's own message may quote the text.
            return [RequestError(Kind.MODEL_FAILED, f"made the tokenizer fail ({type(error).__name__}).", index=0)]

    def _fill(self) -> list[_Item]:
        """One text from each request in turn, up to the token budget."""
        items: list[_Item] = []
        room = self._runner.packer.budget
        turns = deque((number, request) for number, request in self._open.items() if request.waiting)
        while turns:
            number, request = turns.popleft()
            room -= len(request.tokens[request.waiting[0]].ids)
            if room < 0 and items:
                break
            items.append(_Item(number, request, request.waiting.popleft()))
            if request.waiting:
                turns.append((number, request))
        for number in dict.fromkeys(item.number for item in items):  # Whoever got a turn goes to the back.
            self._open[number] = self._open.pop(number)
        return items

    def _run(self, items: list[_Item], retry: bool = True) -> None:
        tokens = [item.request.tokens[item.position] for item in items]
        options = [item.request.job.options[item.position] for item in items]
        try:
            predictions = self._runner.task.finish(self._runner(tokens), tokens, options)
        except Exception as error:
            out_of_memory = catalogue.is_out_of_memory(error)
            # A fast mode gets no second chance: eager will show whether the fault was the mode's or the text's.
            if not self._runner.device.usable() or not (out_of_memory or self._eager):
                raise
            if out_of_memory and len(items) == 1 and not retry:
                raise
            cause = catalogue.diagnose(catalogue.describe(error)).cause
        else:
            for (number, request, position), prediction in zip(items, predictions, strict=True):
                request.predictions[position] = prediction
                if len(request.predictions) == len(request.tokens):
                    ordered = [request.predictions[each] for each in range(len(request.tokens))]
                    self._close(number, Result(ordered, sum(len(each.ids) for each in request.tokens)))
            return
        # Outside the handler, whose traceback would keep the failed step's tensors alive.
        self._runner.device.release_memory()
        self._beat()
        if len(items) > 1:
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                if half := [item for item in half if item.number in self._open]:
                    self._run(half)
        elif retry:
            self._run(items, retry=False)
        else:
            message = f"made the model fail ({cause})."
            self._close(items[0].number, RequestError(Kind.MODEL_FAILED, message, index=items[0].position))
