"""The native generator on our kernels, and on NumPy."""

import pytest
import torch

import generators
import models
import natives
from generators import PROMPTS
from safeserve.core.modes import Backend
from safeserve.engine.native.kernels import panels


@pytest.mark.parametrize("backend", [Backend.KERNELS, Backend.NUMPY])
@pytest.mark.parametrize("family", generators.NATIVE)
def test_greedy_text_is_generates(tmp_path, family, backend):
    engine = generators.native(generators.save_native(tmp_path / "m", family), backend, threads=2)
    natives.assert_numpy_records_the_same(engine.folder, engine.settings)
    generators.assert_greedy_alone_together_and_reused(engine)


def test_a_checkpoint_in_bfloat16_gets_int16_and_one_in_float32_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(panels, "FEW_WEIGHTS", 0)
    folder = generators.save_native(tmp_path / "m", "llama", initializer_range=0.02)
    assert generators.native(folder, precision="auto").info.precision == "float32"
    models.Reference(folder).model.to(torch.bfloat16).save_pretrained(folder)
    assert generators.native(folder, precision="auto").info.precision == "int16"


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_the_integer_precisions_pass_the_probe_and_ignore_neighbours_and_reuse(tmp_path, precision):
    folder = generators.save_native(tmp_path / "m", "qwen3", initializer_range=0.02)
    engine, long = generators.native(folder, precision=precision), " ".join(PROMPTS[:7])
    assert engine.info.precision == precision
    alone = engine(long, max_new_tokens=12, cache_key="k")
    again, *_ = engine.run([generators.job(long, *PROMPTS, max_new_tokens=12, cache_key="k")])[0].predictions
    assert (again.text, again.cached_tokens >= 32) == (alone.text, True)
