"""The scheduler over a real model, with faults put into its forward pass."""

import dataclasses
import itertools
import math

import pytest
import torch

import models
from local import Engine
from safeserve.core.errors import Kind
from safeserve.core.jobs import Job, Result
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.scheduler import EncoderScheduler
from safeserve.engine.modes import Eager
from safeserve.engine.stock.encoder.network import Network


@pytest.fixture(scope="module")
def runner(tiny):
    return Engine(tiny, batch_tokens=256).scheduler._runner


def job(*texts):
    return Job(list(texts), [ClassifyOptions()] * len(texts))


def schedule(runner):
    return EncoderScheduler(runner, lambda: None, Settings())


def with_network(runner, network, compiled=False):
    mode = Eager(network)
    mode.compiled = compiled
    return dataclasses.replace(runner, mode=mode)


def finish(runner, jobs):
    """The outcomes, in the order that they came."""
    scheduler, done = schedule(runner), {}
    scheduler.add(jobs)
    while not scheduler.idle:
        done |= scheduler.step().outcomes
    return done


def with_nan_on(runner, word, compiled=False):
    token = models.tokenizer().convert_tokens_to_ids(word)
    return with_network(runner, lambda grid: runner.mode(grid) * (torch.nan if token in grid[0] else 1), compiled)


def test_a_small_request_does_not_wait_for_a_large_one(runner):
    assert list(finish(runner, {1: job(*models.texts(200)), 2: job("short")})) == [2, 1]


def test_answers_keep_the_order_of_their_texts(runner):
    texts = models.texts(300)
    alone = finish(runner, {place: job(text) for place, text in enumerate(texts)})
    for place, prediction in enumerate(finish(runner, {0: job(*texts)})[0].predictions):
        assert prediction.scores[0][1] == pytest.approx(alone[place].predictions[0].scores[0][1], abs=1e-5)


def test_running_out_of_memory_splits_the_step_and_blames_nobody(runner):
    def cramped(grid):
        if grid[0].numel() > 40:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return runner.mode(grid)

    jobs = {place: job(text) for place, text in enumerate(models.texts(30))}
    done = finish(with_network(runner, cramped, compiled=True), jobs)
    assert [type(outcome) for outcome in done.values()] == [Result] * 30


def test_a_text_that_gives_nan_fails_only_its_own_request(runner):
    done = finish(with_nan_on(runner, "zebra"), {1: job("fine"), 2: job("fine", "a zebra"), 3: job("also fine")})
    assert (type(done[1]), type(done[3])) == (Result, Result)
    assert (done[2].kind, done[2].index) == (Kind.MODEL_FAILED, 1)
    assert "zebra" not in done[2].message


def test_a_fast_mode_that_fails_ends_its_engine(runner):
    with pytest.raises(FloatingPointError):
        finish(with_nan_on(runner, "zebra", compiled=True), {1: job("a zebra")})


def test_requests_of_one_size_finish_one_after_another_and_not_all_at_the_end(runner):
    scheduler, finished_at = schedule(runner), []
    scheduler.add({number: job(*models.texts(60)) for number in range(10)})
    steps = 0
    while not scheduler.idle:
        steps += 1
        finished_at += [steps] * len(scheduler.step().outcomes)
    assert finished_at[0] < steps / 3


def test_a_step_tokenizes_a_bounded_share_and_starts_with_the_smallest_request(runner, monkeypatch):
    scheduler, read, counted = schedule(runner), runner.task.tokenize, []
    monkeypatch.setattr(runner.task, "tokenize", lambda texts, options: counted.extend(texts) or read(texts, options))
    scheduler.add({number: job(*models.texts(200)) for number in range(50)} | {50: job("short")})
    assert list(scheduler.step().outcomes) == [50]
    assert len(counted) <= 1024


def test_running_out_of_memory_while_choosing_the_layout_is_reported(tiny, monkeypatch):
    def cramped(network, grid):
        if grid.shape[1] > 1:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return forward(network, grid)

    forward = Network.forward
    monkeypatch.setattr(Network, "forward", cramped)
    info = Engine(tiny).info
    assert info.layout == "single"
    assert "The padded layout ran out of memory" in info.warnings[0]


def test_a_large_request_keeps_a_quarter_of_the_steps_however_many_small_ones_come(runner):
    def steps_beside(small_ones):
        scheduler, numbers = schedule(runner), itertools.count(1)
        scheduler.add({0: job(*["my card is late"] * 250)})
        for step in range(1, 500):
            scheduler.add({next(numbers): job(*["my card is late"] * 5) for _ in range(small_ones)})
            if 0 in scheduler.step().outcomes:
                return step
        return math.inf

    assert steps_beside(20) <= 4 * steps_beside(0) + 4
