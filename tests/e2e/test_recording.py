"""A recorded forward pass gives the very bits of the family's own code, and trusts none of its indices."""

import dataclasses

import numpy as np
import pytest

import natives
from safeserve.cache.array_file import ArrayFile
from safeserve.checkpoint.folder import inspect
from safeserve.engine.metadata.config import load_config
from safeserve.engine.native import on_kernels
from safeserve.engine.native.answers import resolved
from safeserve.engine.native.kernels.layout import Layout
from safeserve.engine.native.kernels.library import best_library, load_kernels
from safeserve.engine.native.loading import read_weights
from safeserve.engine.native.on_numpy import Texts
from safeserve.engine.native.recording import Recording
from safeserve.families import family_of
from safeserve.families.operations import Tokens

pytestmark = pytest.mark.skipif(not best_library(), reason="the kernels do not run on this CPU")
# The others have a convolution, or sizes that have to be padded.
RECORDED = ["bert", "mpnet", "distilbert", "modernbert", "deberta-v2", "gte", "gemma3_text", "llama", "mistral"]


def laid_out(folder, row):
    checkpoint = inspect(natives.save(folder, row, ""))
    family = family_of(checkpoint, resolved(load_config(checkpoint)), 200)
    return family, on_kernels.lay_out(read_weights(checkpoint, family), "int16")


def tokens(lengths, picks=False):
    offsets, positions = np.cumsum([0, *lengths]), np.concatenate(list(map(np.arange, lengths)))
    ids = np.random.default_rng(0).integers(0, 1000, offsets[-1])
    return Tokens(ids, positions, 0 * ids, Texts(offsets), offsets[:-1] if picks else None)


@pytest.mark.parametrize("row", RECORDED)
def test_it_equals_the_operations_one_at_a_time(row, tmp_path):
    (family, arrays), kernels = laid_out(tmp_path, row), load_kernels(best_library())
    for picks in (False, True):
        recording = Recording(family, Layout(arrays), picks)
        for lengths in ([1], [11], [16, 3, 90]):
            given, beats = tokens(lengths, picks), []
            expected = family.body(on_kernels.KernelOperations(kernels, ArrayFile({}, arrays)), given)
            np.testing.assert_array_equal(recording.run(kernels, given, lambda: beats.append(None)), expected)  # noqa: B023
            assert len(beats) == (1 if sum(lengths) < 64 else family.layers + 1)


@pytest.mark.parametrize("name", ["ids", "positions", "types", "wanted"])
@pytest.mark.parametrize("index", [-1, 10**6])
def test_an_index_outside_its_table_is_refused(name, index, tmp_path):
    (family, arrays), given = laid_out(tmp_path, "bert"), tokens([5], picks=True)
    wrong = dataclasses.replace(given, **{name: np.full_like(getattr(given, name), index)})
    with pytest.raises(IndexError):
        Recording(family, Layout(arrays), picks=True).run(load_kernels(best_library()), wrong, list)
