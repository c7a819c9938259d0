"""What one model's requests leave for another's."""

import contextlib
import gc
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.core.errors import Refusal
from safeserve.hosts.builtin.shares import Claim, Shares, share_cores

LARGEST, FOR_ONE = 6_553_500, 6 * 6_553_500


def hold(shares, owner, size):
    claim = Claim(shares, None)
    try:
        claim.count_bytes(size, size)
        claim.settle_on(owner, size)
    except Refusal:
        claim.release()
        raise
    return claim


@given(st.lists(st.integers(1, LARGEST) | st.none(), max_size=200))
def test_whatever_one_model_holds_another_has_room_for_the_largest_body(events):
    shares, held = Shares(lambda: FOR_ONE, lambda: 100), []
    for size in events:
        if size:
            with contextlib.suppress(Refusal):
                held.append(hold(shares, "a", size))
        elif held:
            held.pop(0).release()
        assert len(held) <= 50
        hold(shares, "b", LARGEST).release()
    for claim in held:
        claim.release()
    assert (shares.bytes.used, shares.connections.used) == (0, 0)


def test_a_model_borrows_what_is_idle_and_all_together_stay_within_the_total():
    shares, counts = Shares(lambda: FOR_ONE, lambda: 10_000), dict.fromkeys(range(30), 0)
    for owner in counts:
        with contextlib.suppress(Refusal):
            while hold(shares, owner, 1_000_000):
                counts[owner] += 1
    assert (counts[0], counts[1], shares.bytes.used < 2 * FOR_ONE) == (40, 20, True)
    hold(shares, "the last", 2000)


def test_a_length_that_is_only_declared_holds_nothing_but_is_refused_at_once_where_it_cannot_fit():
    shares = Shares(lambda: FOR_ONE, lambda: 100)
    for _ in range(100):
        Claim(shares, "a").count_bytes(0, LARGEST)
    for _ in range(5):
        hold(shares, "a", LARGEST)
    with pytest.raises(Refusal, match="max_open_bytes"):
        Claim(shares, "a").count_bytes(0, LARGEST)


def test_any_number_of_small_bodies_that_stall_leave_room_for_another_model():
    shares = Shares(lambda: FOR_ONE, lambda: 100)
    for size in [65_000] * 5000 + [70_000] * 20_000:
        with contextlib.suppress(Refusal):
            Claim(shares, "a").count_bytes(size, size)
    hold(shares, "b", LARGEST)


def test_the_cores_are_divided_among_the_models_that_are_at_work():
    shares = {}
    instances = [
        types.SimpleNamespace(open_requests=count, share_cores=lambda share, at=at: shares.update({at: share}))
        for at, count in enumerate([9, 0, 0])
    ]
    share_cores(instances, instances[1])
    share_cores(instances)
    assert shares == {0: 1, 1: 0.5}


def test_no_full_collection_stops_the_server_until_a_large_body_has_gone(request):
    def full_collections_while_parsing():
        gc.collect()
        before = gc.get_stats()[2]["collections"]
        rows = [[] for _ in range(max(500_000, len(gc.get_objects())))]
        del rows
        return gc.get_stats()[2]["collections"] - before

    usual = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*usual))
    gc.set_threshold(700)
    claim = hold(Shares(lambda: FOR_ONE, lambda: 100), "a", LARGEST)
    assert full_collections_while_parsing() == 0
    claim.release()
    assert full_collections_while_parsing() > 0
