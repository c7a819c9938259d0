"""An array file gives back what was written, or nothing."""

import itertools

import numpy as np
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from properties import examples
from safeserve.cache import array_file

ARRAYS = st.dictionaries(
    st.text(max_size=5),
    numpy_st.arrays(st.sampled_from(["<f4", "<f8", "<i4", "u1"]), numpy_st.array_shapes(max_side=4)),
    max_size=3,
)
_names = itertools.count()


@examples(100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(ARRAYS, st.integers(0, 10_000), st.integers(1, 255))
def test_it_comes_back_whole_unless_any_byte_is_changed_or_missing(tmp_path, arrays, place, change):
    array_file.write(path := tmp_path / str(next(_names)), {"a": [1]}, arrays)
    found, saved = array_file.mapped(path), path.read_bytes()
    found.file.close()
    assert (found.about, found.arrays.keys()) == ({"a": [1]}, arrays.keys())
    for name, array in arrays.items():
        np.testing.assert_array_equal(found.arrays[name], array, strict=True)
        assert found.arrays[name].ctypes.data % 64 == 0
    place %= len(saved)
    for damaged in (saved[:place], saved[:place] + bytes([saved[place] ^ change]) + saved[place + 1 :]):
        (other := tmp_path / str(next(_names))).write_bytes(damaged)
        assert array_file.read(other) is None


def test_a_mapped_file_may_be_replaced_but_not_written_to(tmp_path):
    array_file.write(path := tmp_path / "file", {}, {"a": np.ones(3)})
    first = array_file.mapped(path)
    array_file.write(path, {}, {"a": np.zeros(3)})
    second = array_file.mapped(path)
    with first.file, second.file:
        path.write_bytes(b"")
        assert (first.unchanged(), first.arrays["a"].tolist(), second.unchanged()) == (True, [1, 1, 1], False)
