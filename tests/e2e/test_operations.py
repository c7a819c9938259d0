"""The kernels and torch's operations, against the NumPy operations, which are the specification."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeserve.cache.array_file import ArrayFile
from safeserve.engine.device import Device
from safeserve.engine.native import on_kernels, on_numpy
from safeserve.engine.native.kernels.library import best_library, load_kernels
from safeserve.engine.native.on_numpy import Cached, NumpyOperations, Texts
from safeserve.engine.native.on_torch.attention import WithinTexts
from safeserve.engine.native.on_torch.cached_attention import CachedAttention
from safeserve.engine.native.on_torch.operations import TorchOperations
from safeserve.families.family import Linear
from safeserve.families.operations import Attention

pytestmark = pytest.mark.skipif(not best_library(), reason="the kernels do not run on this CPU")
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


WEIGHTS = {
    "layer": Linear(floats(80, 48) / 14, floats(80)),
    "norm": floats(2, 48),
    "gains": floats(48),
    "head_gains": floats(12),
    "rotations": floats(700, 12) / 2,
    "bias": floats(4, 2 * 720 + 1),
    "buckets": np.sort(RANDOM.integers(0, 90, 2 * 700 + 1)),
    "positions": floats(2, 4, 90, 12),
}
NUMPY = NumpyOperations(on_numpy.lay_out(WEIGHTS.items()))
TORCH = TorchOperations(WEIGHTS.items(), Device(), torch.float32)


@pytest.fixture(scope="module")
def kernels():
    library = load_kernels(best_library())
    return on_kernels.KernelOperations(library, ArrayFile({}, on_kernels.lay_out(WEIGHTS.items(), "float32")))


CALLS = {
    **{
        f"linear-{name}": lambda ops, x, _, name=name: ops.linear(x, "layer", name)
        for name in (None, "gelu", "gelu_tanh", "silu", "relu", "tanh")
    },
    **{
        f"gated-{name}": lambda ops, x, other, name=name: ops.linear(x, "layer", name, ops.linear(other, "layer"))
        for name in ("gelu", "silu", "relu")
    },
    "with_neighbours": lambda ops, x, other: ops.with_neighbours(x, (other[:, 0] > 0).cumsum(0) % 3),
    "layer_norm": lambda ops, x, _: ops.layer_norm(x, "norm", 0.1),
    "layer_norm-of-a-sum": lambda ops, x, other: ops.layer_norm(x, "norm", 1e-12, other),
    "rms_norm": lambda ops, x, _: ops.rms_norm(x, "gains", 0.1),
    "rms_norm-by-head": lambda ops, x, _: ops.rms_norm(x, "head_gains", 1e-6),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("tokens", [1, 8, 37])
def test_the_operations_on_each_token(kernels, call, tokens):
    given = 3 * floats(tokens, 48), floats(tokens, 48)
    expected = call(NUMPY, *map(np.copy, given))
    assert expected.dtype == np.float32
    np.testing.assert_allclose(call(kernels, *map(np.copy, given)), expected, atol=1e-4)
    np.testing.assert_allclose(call(TORCH, *map(torch.tensor, given)), expected, atol=1e-4)


@given(
    st.lists(st.integers(1, 140), min_size=1, max_size=4) | st.just([600]),
    st.sampled_from([{}, {"bias": "bias"}, {"buckets": "buckets", "positions": "positions"}, {"key_heads": 2}]),
    st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window": st.sampled_from([None, 1, 5, 70]),
            "rotations": st.sampled_from([None, "rotations"]),
        }
    ),
    st.integers(1, 3),
)
def test_attention_within_texts(kernels, lengths, kind, switches, threads):
    texts, options = Texts(np.cumsum([0, *lengths])), Attention(4, 4, 12)._replace(**kind, **switches)
    query, key, value = NUMPY.thirds(floats(sum(lengths), 3 * 48))
    three = query, key[:, : 12 * options.key_heads], value[:, : 12 * options.key_heads]
    expected = NUMPY.attention(*three, texts, options, 0)
    kernels.set_threads(threads)
    np.testing.assert_allclose(kernels.attention(*three, texts, options, 0), expected, atol=1e-4)
    segments = torch.tensor(np.arange(len(lengths)).repeat(lengths))[None]
    attend = WithinTexts(TORCH, segments, torch.cat([torch.arange(length) for length in lengths]))
    np.testing.assert_allclose(TORCH.attention(*map(torch.tensor, three), attend, options, 0), expected, atol=1e-4)


def test_a_nan_stays_in_its_own_text_and_a_text_past_a_table_is_refused(kernels):
    query, key, value = floats(3, 150, 48)
    key[120, 3] = np.nan
    found = kernels.attention(query, key, value, Texts(np.array([0, 10, 150])), Attention(4, 4, 12), 0)
    assert (np.isfinite(found[:10]).all(), np.isnan(found[10:, :12]).all()) == (True, True)
    for table in ({"rotations": "rotations"}, {"bias": "bias"}, {"buckets": "buckets", "positions": "positions"}):
        with pytest.raises(ValueError, match="attention"):
            kernels.attention(*floats(3, 705, 48), Texts(np.array([0, 705])), Attention(4, 4, 12, **table), 0)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=4),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 5, 40]),
    st.sampled_from([None, "rotations"]),
)
def test_attention_through_the_cache_is_that_of_the_whole_text(kernels, steps, key_heads, window, rotations):
    options, total = Attention(4, key_heads, 12, True, window, rotations), sum(steps)
    three = floats(total, 48), floats(total, 12 * key_heads), floats(total, 12 * key_heads)
    expected = NUMPY.attention(*three, Texts(np.array([0, total])), options, 0)
    blocks = RANDOM.permutation(8)[None]
    caches = {ops: list(np.zeros((2, 128, key_heads, 12), np.float32)) for ops in (NUMPY, kernels)}
    family = type("Family", (), {"attention": options})
    on_torch = CachedAttention(family, TORCH, list(torch.zeros(2, 128, key_heads, 12)), None)
    for before, count in zip(np.cumsum([0, *steps]), steps, strict=False):
        new, wanted = [each[before : before + count] for each in three], expected[before : before + count]
        for ops, cache in caches.items():
            texts = Texts(np.array([0, count]), Cached(cache, np.array([before]), blocks))
            np.testing.assert_allclose(ops.attention(*map(np.copy, new), texts, options, 0), wanted, atol=1e-4)
        slots = torch.tensor(on_torch.in_view(np.arange(before + count), count))
        attend = on_torch.one_by_one(torch.arange(before, before + count), [slots], [count])
        np.testing.assert_allclose(TORCH.attention(*map(torch.tensor, new), attend, options, 0), wanted, atol=1e-4)
