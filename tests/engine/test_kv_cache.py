"""Whatever sequences join and leave, each keeps its own keys and values."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from safeserve.engine.decoder.kv_cache import OWNERS, POSITIONS, KVCache
from safeserve.engine.device import Device


@given(st.lists(st.tuples(st.integers(1, 80), st.booleans()), min_size=1, max_size=12))
@example([(80, False), (80, False), (80, False), (5, True)])
def test_compacting_keeps_every_token_and_shrinks_the_span(sequences):
    cache = KVCache([torch.Size([1, 1])], torch.float32, 1000, Device())
    [keys] = cache.tensors
    for owner, (length, _) in enumerate(sequences, 1):
        keys[cache.claim(owner, np.arange(length)), 0, 0] = 1000.0 * owner + torch.arange(length)
    kept = {owner: length for owner, (length, stays) in enumerate(sequences, 1) if stays}
    for owner in set(range(1, len(sequences) + 1)) - kept.keys():
        cache.release(owner)
    cache.compact()
    for owner, length in kept.items():
        slots = np.flatnonzero(cache.table[OWNERS] == owner)
        assert sorted(cache.table[POSITIONS, slots]) == list(range(length))
        assert keys[slots, 0, 0].tolist() == (1000 * owner + cache.table[POSITIONS, slots]).tolist()
    assert cache.span < 2 * (sum(kept.values()) + 2 + 63)
