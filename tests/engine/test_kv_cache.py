"""Whatever sequences join, share and leave, each finds its own keys and values."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from safeserve.engine.generator.kv_cache import BLOCK, CacheEntry, KVCache

# Few different runs of tokens, so that prefixes often match.
_IDS = st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 15, 16, 400])), min_size=1, max_size=4).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


def marks(ids):
    """Like a key, each depends on all the tokens up to its own."""
    return (np.array(ids) * np.arange(1, len(ids) + 1)).cumsum()


def run(cache, entry, most):
    cache.reuse(entry)
    cache.make_room(entry, count := min(entry.pending, most))
    end = entry.cached + count
    cache.tensors[0][entry.slots(end)[entry.cached :]] = marks(entry.ids)[entry.cached : end]
    cache.advance(entry, count)


@given(st.lists(st.tuples(_IDS, st.integers(1, 300), st.booleans()), min_size=1, max_size=12))
def test_sharing_and_evicting_never_give_a_sequence_anothers_keys(orders):
    cache, running = KVCache([()], np.zeros, 1600, 16_384), []
    for ids, chunk, oldest_leaves in orders:
        while running and (oldest_leaves or len(ids) + sum(len(each.ids) for each in running) > 1600):
            cache.release(running.pop(0))
            oldest_leaves = False
        running.append(CacheEntry(ids, [], shares=True))
        for entry in (each for each in running if each.pending):
            run(cache, entry, chunk)
        for entry in running:
            assert entry.reused < len(entry.ids)
            assert np.array_equal(cache.tensors[0][entry.slots(entry.cached)], marks(entry.ids)[: entry.cached])
    for entry in running:
        cache.release(entry)
    cache.make_room(CacheEntry([], []), cache.size - BLOCK)  # No block was lost.


def test_idle_prefixes_are_bounded_on_a_cpu_and_lose_their_ends_first():
    cache = KVCache([()], np.zeros, 1000, idle_tokens=2 * BLOCK)
    for expected in (0, 2 * BLOCK):
        run(cache, entry := CacheEntry(list(range(100)), [], shares=True), 100)
        assert entry.reused == expected
        cache.release(entry)


@given(_IDS)
def test_a_fork_goes_its_own_way(ids):
    cache, first = KVCache([()], np.zeros, 3300, 0), CacheEntry(ids, [])
    run(cache, first, len(ids))
    for token, entry in enumerate((first, second := cache.fork(first)), 7):
        entry.ids.append(token)
        run(cache, entry, 1)
    for entry in (first, second):
        assert np.array_equal(cache.tensors[0][entry.slots(entry.cached)], marks(entry.ids))
        cache.release(entry)
    cache.make_room(CacheEntry([], []), cache.size - BLOCK)
