import random

from hypothesis import given
from hypothesis import strategies as st

from safeserve.core.layouts import PADDED, SINGLE
from safeserve.engine.encoder.packing import Packer, TokenBuckets


@st.composite
def cases(draw):
    limit = draw(st.sampled_from([8, 48, 64, 100, 256, 512]))
    packer = Packer(
        draw(st.sampled_from([PADDED, SINGLE])),
        limit,
        draw(st.sampled_from([1, 300, 8192])),
        draw(st.booleans()),
    )
    return packer, draw(st.lists(st.integers(1, limit) | st.integers(1, min(limit, 20)), min_size=1, max_size=200))


@given(cases())
def test_every_text_gets_one_place_within_the_limits(case):
    packer, lengths = case
    placed = []
    for rows, shape in packer.arrange(lengths):
        assert len(rows) <= shape.rows <= packer.most_rows(shape.width)
        assert shape.width <= packer.max_tokens
        assert not packer.bucketed or shape in packer.buckets()
        for row in rows:
            assert sum(lengths[index] for index in row) <= shape.width
            assert len(row) == 1
            placed += row
    assert sorted(placed) == list(range(len(lengths)))


@given(st.lists(st.integers(8, 256), min_size=1, max_size=64))
def test_no_more_than_half_of_a_pass_is_padding(lengths):
    assert sum(shape.rows * shape.width for _, shape in Packer(PADDED, 256, 1024).arrange(lengths)) <= 2 * sum(lengths)


@given(cases(), st.booleans(), st.sampled_from([1, 8]))
def test_token_buckets_give_every_text_a_place_in_a_captured_shape(case, end_to_end, least):
    packer, lengths = case
    packer = TokenBuckets("packed", packer.max_tokens, packer.budget, True, end_to_end=end_to_end, least_length=least)
    placed = []
    for rows, shape in packer.arrange(lengths):
        assert shape in packer.buckets()
        assert len(rows) <= shape.rows
        for row in rows:
            assert max(lengths[index] for index in row) <= shape.width
            assert sum(max(lengths[index], least) for index in row) <= shape.width * (shape.rows if end_to_end else 1)
            placed += row
    assert sorted(placed) == list(range(len(lengths)))


def test_token_buckets_waste_little_at_light_loads():
    rng, packer = random.Random(0), TokenBuckets("packed", 256, 8192, True)
    for count in (2, 4, 8, 16, 32):
        loads = [[rng.randint(5, 30) for _ in range(count)] for _ in range(200)]
        slots = sum(shape.rows * shape.width for lengths in loads for _, shape in packer.arrange(lengths))
        assert slots < 1.35 * sum(map(sum, loads))
