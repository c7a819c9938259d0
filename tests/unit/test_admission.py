"""What is admitted beside the open requests, and how the callers who have left are found."""

import contextlib
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.core.errors import Refusal
from safeserve.core.jobs import Result
from safeserve.core.options import ClassifyOptions, EntityOptions, SamplingParams
from safeserve.core.settings import Settings
from safeserve.engine.speed import Speedometer
from safeserve.hosts.jvm import callers
from safeserve.hosts.jvm.callers import Callers
from safeserve.service.admission import Admission
from safeserve.wire.message import Record, Request


def refusal(admission, name, size=10, work=1, speed=None, now=0):
    try:
        admission.admit(name, size, work, speed, now)
    except Refusal as error:
        return error
    return None


@given(st.lists(st.integers(2000, 100_000) | st.none(), max_size=80))
def test_the_limits_hold_and_a_tiny_request_is_refused_only_by_the_count(events):
    admission, held = Admission(Settings(max_open_bytes=600_000, max_open_requests=20), 100), {}
    for name, size in enumerate(events):
        if size is None and held:
            del held[first := next(iter(held))]
            admission.release(first, 0)
        elif size and not refusal(admission, name, size):
            held[name] = size
        assert size is None or held, "an idle server takes any valid request"
        assert sum(held.values()) <= 600_000
        assert len(held) <= 20
        if refusal(admission, "tiny"):
            assert len(held) == 20
        else:
            admission.release("tiny", 0)


def test_large_bodies_leave_room_for_smaller_ones():
    admission = Admission(Settings(), 100)
    refusals = [refusal(admission, name, 6_500_000) for name in range(8)]
    assert [bool(each) for each in refusals] == [False] * 5 + [True] * 3
    assert "(max_open_bytes)" in refusals[-1].message
    assert not refusal(admission, "smaller", 1_000_000)


def test_a_lower_limit_on_one_body_does_not_limit_how_many_are_open():
    admission = Admission(Settings(max_body_bytes=10_000), 100)
    assert not any(refusal(admission, name, 10_000) for name in range(1000))


def test_work_that_could_not_be_finished_in_time_is_refused_but_small_work_is_not():
    admission = Admission(Settings(request_timeout=60), 100)
    refusals = [refusal(admission, name, work=1000, speed=100) for name in range(6)]  # 10 s each
    assert [bool(each) for each in refusals] == [False] * 4 + [True] * 2
    assert ("for about 40 s" in refusals[-1].message, refusals[-1].retry_after) == (True, 20)
    assert not refusal(admission, "small", work=10, speed=100)
    assert not refusal(admission, "later", work=1000, speed=100, now=18)


def test_one_huge_request_shuts_nobody_out():
    admission = Admission(Settings(request_timeout=60), 100)
    assert not refusal(admission, "huge", work=10**7, speed=100)
    assert not refusal(admission, "large", work=1000, speed=100)


def test_the_speed_is_known_only_during_a_backlog_of_a_second_and_follows_it():
    speedometer = Speedometer()
    assert [speedometer.after_step(50, 0.5) for _ in range(5)] == [None, 100, 100, 100, 100]
    assert [speedometer.after_step(500, 0.5) for _ in range(25)][-1] == 1000
    assert (speedometer.after_step(None, 0.5), speedometer.after_step(1, 0.5)) == (None, None)


@pytest.mark.parametrize(("latency", "closes_at"), [(1, 109), (10, 104)])
def test_a_stopping_server_closes_in_time_for_its_slowest_requests(latency, closes_at):
    admission = Admission(Settings(), 100)
    admission.admit("a", 10, 1, None, 0)
    admission.release("a", latency, Result([], 0))
    admission.stop_by(123.5)
    assert not refusal(admission, "b", now=closes_at - 1)
    assert "stopping" in refusal(admission, "c", now=closes_at).message
    assert not admission.drained(closes_at)
    admission.release("b", closes_at)
    assert admission.drained(closes_at)


def test_work_counts_what_the_model_will_do():
    def work(text, options):
        return admission.estimate_work(Request([Record([text], options)]))

    admission = Admission(Settings(), 100)
    assert work("a" * 10**6, ClassifyOptions()) == work("a" * 1000, ClassifyOptions()) == 100
    assert work("a" * 10**6, EntityOptions()) > 10**5
    for _ in range(40):
        admission.admit("a", 10, 1, None, 0)
        admission.release("a", 1, Result([None, None], 5, generated_tokens=20))
    asked = [{"max_new_tokens": 4096}, {"max_new_tokens": 3}, {"min_new_tokens": 50}]
    assert [round(work("a", SamplingParams(each, count=2))) for each in asked] == [20, 6, 100]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        try:
            Callers(server.getsockname()[1])
        except OSError as error:
            pytest.skip(str(error))

        def call():
            """The caller's end, the server's, and when the request was seen."""
            caller = stack.enter_context(socket.create_connection(server.getsockname()))
            caller.sendall(b"a request")
            own = stack.enter_context(server.accept()[0])
            own.recv(100)
            seen_at = time.monotonic()
            time.sleep(0.1)
            return caller, own, seen_at

        yield call, lambda seen_at: Callers(server.getsockname()[1]).has_left(seen_at, 0)


def test_a_caller_who_closes_has_left_and_one_who_waits_has_not(listener):
    call, has_left = listener
    (first, _, first_seen), (second, _, second_seen) = call(), call()
    assert (has_left(first_seen), has_left(second_seen)) == (False, False)
    first.close()
    assert (has_left(first_seen), has_left(second_seen)) == (True, False)
    second.close()
    assert has_left(second_seen)


def test_an_idle_connection_hides_nobody_and_counts_again_with_its_next_request(listener):
    call, has_left = listener
    kept_alive, own, _ = call()
    own.sendall(bytes(200))
    leaver, _, seen_at = call()
    leaver.close()
    assert has_left(seen_at)
    own.sendall(bytes(200))
    kept_alive.sendall(b"the next request, in the same tick as that answer")
    assert not has_left(time.monotonic())


def test_a_worker_that_is_held_up_while_it_looks_drops_nobody(listener, monkeypatch):
    def slowly(port):
        found = list(sockets(port))
        time.sleep(0.2)
        return found

    call, has_left = listener
    sockets, (_, _, seen_at) = callers._sockets, call()
    monkeypatch.setattr(callers, "_sockets", slowly)
    assert not has_left(seen_at)


def test_100_continue_is_no_answer(listener):
    call, has_left = listener
    _, own, seen_at = call()
    own.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert not has_left(seen_at)


def test_a_port_that_the_kernel_does_not_list_tells_nothing():
    with socket.socket() as unused, pytest.raises(OSError, match="kernel"):
        unused.bind(("127.0.0.1", 0))
        Callers(unused.getsockname()[1])


def test_a_streams_wait_is_held_against_its_own_limit():
    admission = Admission(Settings(request_timeout=1, stream_timeout=100), 2000, generates=True)
    admission.admit("first", 10, 1000, None, 0)
    assert "request_timeout" in refusal(admission, "plain", work=1000, speed=100).message
    admission.admit("stream", 10, 1000, 100, 0, streamed=True)
    admission.admit("another", 10, 1000, 100, 0, streamed=True)
    with pytest.raises(Refusal, match="stream_timeout"):
        admission.admit("too slow", 10, 1000, 10, 0, streamed=True)
