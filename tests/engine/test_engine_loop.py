"""The channel, the engine's loop, its heartbeats and its threads."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import models
from safeserve.checkpoint.folder import inspect
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.engine import main, startup
from safeserve.engine.heartbeat import Heartbeat
from safeserve.engine.threads import CoreWait, ThreadGovernor
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import Cancel, ModelSpec, Plan, StepResult, Work


@contextlib.contextmanager
def channels():
    """The supervisor's end, which never blocks, and the engine's."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        yield Channel(ours), Channel(theirs)


@given(st.lists(st.sampled_from([0, 1, 1000, 131_060, 300_000]), min_size=1, max_size=6))
def test_messages_arrive_whole_and_in_order_before_the_end_is_reported(sizes):
    sent, received = [bytes([place]) * size for place, size in enumerate(sizes)], []
    with channels() as (ours, theirs):

        def send_and_leave():
            for message in sent:
                theirs.send(message)
            theirs.socket.close()

        (sender := threading.Thread(target=send_and_leave)).start()
        with pytest.raises(EOFError):
            while select.select([ours.socket], [], [], 30)[0]:
                received += ours.receive()
        sender.join()
    assert received == sent


def test_sending_to_an_engine_that_does_not_read_never_blocks():
    with channels() as (ours, theirs):
        ours.send(bytes(6_000_000))
        assert (ours.backlog, ours.receive()) == (True, [])
        theirs.socket.close()
        ours.flush()
        assert not ours.backlog


class Endless:
    """A scheduler that never finishes a job, and takes a step only when it is let."""

    full_step_tokens = None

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
        (thread := threading.Thread(target=main.serve, args=(theirs, scheduler, threads), daemon=True)).start()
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
    scheduler, ready = startup.start(
        ModelSpec(inspect(folder).root, settings), Plan("eager"), lambda: beats.append(None)
    )
    scheduler.add({1: Job(["my card"], [ClassifyOptions()])})
    assert list(scheduler.step().outcomes) == [1]
    assert len(beats) >= 12
    assert ready.slowest_step > 0


def threads_in_use(most, free_cores_by_second):
    """The number of threads in each tenth of a second, on a machine where the threads beyond the free cores wait."""
    counts, waited = [], [0.0]
    in_use = [most]

    def read_wait():
        seconds, waited[0] = waited[0], 0.0
        return seconds

    governor = ThreadGovernor(most, in_use.append, read_wait)
    for tick in range(10 * len(free_cores_by_second)):
        waited[0] += 0.1 * (0.1 + 0.8 * max(0, in_use[-1] - free_cores_by_second[tick // 10]))
        governor.after_step(0.1)
        counts.append(in_use[-1])
    return counts


@pytest.mark.parametrize(("most", "free"), [(2, 1), (8, 7), (8, 3), (16, 1)])
def test_threads_give_way_to_other_processes_and_come_back(most, free):
    counts = threads_in_use(most, [most] * 5 + [free] * 60 + [most] * 15)
    assert set(counts[:50]) == set(counts[-50:]) == {most}
    assert sum(free - 1 <= count <= free for count in counts[50:650]) > 0.85 * 600


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="this kernel does not count the wait")
def test_the_wait_for_a_core_is_seen():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            (read_wait := CoreWait())()
            until = time.process_time() + 0.3
            while time.process_time() < until:
                pass
            waited = read_wait()
            rival.kill()
    finally:
        os.sched_setaffinity(0, allowed)
    assert waited > 0.05
