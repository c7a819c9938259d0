"""The engine's loop and its heartbeats."""

import contextlib
import threading
import time

import pytest

import models
from channels import channels
from safeserve.checkpoint.folder import inspect
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.engine import loop
from safeserve.engine.heartbeat import Heartbeat
from safeserve.engine.main import start_engine
from safeserve.engine.threads import ThreadGovernor
from safeserve.ipc.messages import Cancel, ModelSpec, Plan, StepResult, Work


class Endless:
    """A scheduler that never finishes a job, and takes a step only when it is let."""

    full_step_tokens = shared_step_tokens = None

    def __init__(self):
        self.jobs, self.steps, self.turns = {}, [], threading.Semaphore(0)

    @property
    def idle(self):
        return not self.jobs

    def add(self, jobs):
        self.jobs |= jobs

    def cancel(self, number):
        del self.jobs[number]

    def step(self):
        self.steps.append(set(self.jobs))
        self.turns.acquire()
        return StepResult({})


@contextlib.contextmanager
def engine():
    scheduler = Endless()
    with channels() as (ours, theirs):
        threads = ThreadGovernor(1, lambda _: None, lambda: 0.0)
        (thread := threading.Thread(target=loop.serve, args=(theirs, scheduler, threads), daemon=True)).start()
        yield ours, scheduler
        ours.socket.close()
        scheduler.turns.release(100)
        thread.join(30)
        assert not thread.is_alive()


def pump(channel, until):
    heard, deadline = [], time.monotonic() + 30
    while not until(heard):
        assert time.monotonic() < deadline
        channel.flush()
        heard += channel.receive()
    return heard


def test_a_large_request_and_the_word_behind_it_both_arrive_within_two_steps():
    with engine() as (ours, scheduler):
        ours.send(Work({1: Job(["busy"], [])}))
        pump(ours, lambda _: scheduler.steps)
        ours.send(Work({2: Job(["a" * 6_000_000], [])}))
        ours.send(Work({3: Job(["word"], [])}))
        scheduler.turns.release(2)
        pump(ours, lambda _: len(scheduler.steps) == 3)
        assert scheduler.steps[-1] == {1, 2, 3}


def test_an_engine_whose_last_request_is_cancelled_says_that_it_is_alive():
    with engine() as (ours, scheduler):
        ours.send(Work({1: Job(["a"], [])}))
        pump(ours, lambda _: scheduler.steps)
        ours.send(Cancel(1))
        scheduler.turns.release()
        assert pump(ours, lambda heard: len(heard) == 2) == [StepResult({})] * 2
        assert len(scheduler.steps) == 1


def test_heartbeats_are_spaced_out(monkeypatch):
    sent = []
    beat = Heartbeat(lambda: sent.append(time.monotonic()))
    for tick in range(100):
        monkeypatch.setattr(time, "monotonic", lambda tick=tick: 1000 + tick / 10)
        beat()
    assert sent == pytest.approx([1000 + 0.3 * place for place in range(34)])


def test_an_eager_encoder_sends_a_heartbeat_from_every_layer(tmp_path):
    folder, beats = models.save_classifier(tmp_path / "m", num_hidden_layers=12), []
    settings = Settings(precision="float32", threads=1, cache_dir=str(tmp_path / "cache"))
    scheduler, ready, _ = start_engine(
        ModelSpec(inspect(folder).root, settings), Plan("eager"), lambda: beats.append(None)
    )
    scheduler.add({1: Job(["my card"], [ClassifyOptions()])})
    assert list(scheduler.step().outcomes) == [1]
    assert len(beats) >= 12
    assert ready.slowest_step > 0
