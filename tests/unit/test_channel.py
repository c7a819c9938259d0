"""The socket between the supervisor and an engine."""

import select
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from channels import channels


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
