"""A long text in the mode native: it is proven, it costs what it should, and short texts do not wait for it."""

import threading
import tracemalloc

import numpy as np
import pytest

import models
import natives
import sentence_models
from references import assert_close
from safeserve.core.jobs import Job
from safeserve.core.options import EmbedOptions
from safeserve.engine import probing
from safeserve.engine.encoder import scheduler
from safeserve.engine.encoder.long_pass import LongPass
from safeserve.engine.native.kernels.library import best_library
from safeserve.engine.native.on_kernels import KernelOperations
from safeserve.engine.native.on_numpy import NumpyOperations, Texts
from safeserve.families.operations import Attention

pytestmark = pytest.mark.skipif(not best_library(), reason="the kernels do not run on this CPU")


def text(tokens):
    return " ".join(models.texts(tokens // 10, seed=tokens)).encode("ascii", "ignore").decode()[: 5 * tokens]


def job(*texts):
    return Job(list(texts), [EmbedOptions()] * len(texts))


def save(folder, row, **changes):
    return natives.with_pooling(natives.save(folder, row, "", max_position_embeddings=8194, **changes))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return natives.after_eager(save(tmp_path_factory.mktemp("long") / "m", "modernbert"))


@pytest.fixture
def short_turns(monkeypatch):
    """A long text pauses wherever it can, however quick the model is."""
    monkeypatch.setattr(scheduler, "_TURN", 0)


@pytest.mark.parametrize("row", ["modernbert", "deberta-v2", "gemma3_text", "qwen3"])
def test_texts_of_thousands_of_tokens_get_their_librarys_answers(row, tmp_path):
    folder, texts = save(tmp_path / "m", row), [text(1500), "why", text(700), text(600)]
    expected = sentence_models.alone(sentence_models.load(folder).encode, texts)
    for served in natives.on_each_backend(folder):
        assert_close(served({"inputs": texts}), expected)


def test_the_probe_reaches_past_a_window_that_is_longer_than_its_usual_texts(tmp_path, monkeypatch):
    folder, right = save(tmp_path / "m", "mistral", sliding_window=700), KernelOperations.attention
    assert natives.after_eager(folder).info.layout == "packed"

    def without_window(ops, query, key, value, texts, options, layer):
        return right(ops, query, key, value, texts, options._replace(window=None), layer)

    monkeypatch.setattr(KernelOperations, "attention", without_window)
    with pytest.raises(probing.Rejected, match="wrong numbers for 1 text of up to 764 tokens"):
        natives.after_eager(folder)


@pytest.mark.parametrize("window", [None, 64])
def test_numpys_attention_takes_memory_in_step_with_the_text_and_a_window_bounds_its_work(window, monkeypatch):
    peaks, pairs, attend = [], [], NumpyOperations._attend
    monkeypatch.setattr(NumpyOperations, "_attend", lambda *given: pairs.append(given[4].size) or attend(*given))
    for tokens in (1024, 4096):
        three, pairs[:] = np.ones((3, tokens, 16), np.float32), []
        tracemalloc.start()
        NumpyOperations({}).attention(*three, Texts(np.array([0, tokens])), Attention(2, 2, 8, window=window), 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4.5 * peaks[0]
    assert sum(pairs) <= 4096 * (400 if window else 4096)


def test_short_requests_are_answered_while_8192_tokens_are_read(engine, short_turns):
    long_text, queue = text(20_000), engine.scheduler
    alone = engine.run([job(long_text), job("why")])
    assert alone[0].predictions[0].tokens == 8192
    queue.add({0: job(long_text)})
    done = queue.step().outcomes
    for number in (1, 2, 3):
        queue.add({number: job("why" if number < 3 else text(600))})
        while number not in done:
            done |= queue.step().outcomes
        if number < 3:
            assert 0 not in done
            assert_close(done[number].predictions[0].vector.tolist(), alone[1].predictions[0].vector, 0)
    while not queue.idle:
        done |= queue.step().outcomes
    assert_close(done[0].predictions[0].vector.tolist(), alone[0].predictions[0].vector, 0)


def test_a_long_text_ends_however_many_short_ones_come(engine, short_turns):
    engine.scheduler.add({0: job(text(1000))})
    for number in range(1, 2000):
        engine.scheduler.add({number: job("why")})
        if 0 in engine.scheduler.step().outcomes:
            break
    engine.run([])
    assert number < 1999


@pytest.mark.parametrize("turns", [1, 2, 3, 4])
def test_a_bulk_of_long_texts_keeps_its_share_however_many_turns_each_takes(engine, short_turns, turns, monkeypatch):
    def begin(tokens):
        def work(pause):
            for turn in range(1, turns):
                pause(turn / turns)
            return [np.ones((1, 32), np.float32)]

        return LongPass(work)

    queue, long_text, number = engine.scheduler, text(800), 3
    monkeypatch.setattr(queue, "_begin_long", begin)
    queue.add({0: job(*[long_text] * 10), 1: job(long_text), 2: job(long_text), 3: job(long_text)})
    while 0 not in (done := queue.step().outcomes) and number < 100:
        queue.add({(number := number + 1): job(long_text) for _ in done})
    engine.run([])
    assert number <= 3 + 30


def test_long_texts_of_like_length_wait_for_each_other_and_a_cancelled_one_frees_its_thread(engine, short_turns):
    queue, before = engine.scheduler, set(threading.enumerate())
    queue.add({number: job(text(800 + number)) for number in range(5)})
    for _ in range(3):
        queue.step()
    [running] = set(threading.enumerate()) - before
    assert 0 <= queue.full_step_tokens < 800
    for number in range(5):
        queue.cancel(number)
    running.join(10)
    assert (running.is_alive(), queue.idle) == (False, True)


def test_a_fault_in_a_long_pass_is_the_modes_and_a_lack_of_memory_is_tried_again(engine, monkeypatch):
    right, faults = KernelOperations.attention, [MemoryError("out of memory")]

    def failing(*given):
        if faults:
            raise faults.pop()
        return right(*given)

    monkeypatch.setattr(KernelOperations, "attention", failing)
    assert engine.run([job(text(800))])[0].predictions[0].tokens > 512
    faults.append(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        engine.run([job(text(800))])
    engine.scheduler.cancel(0)
