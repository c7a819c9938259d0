"""The native generator on our kernels."""

import pytest

import generators
from generators import PROMPTS
from safeserve.engine.decoder.native_runners import KernelRunner


@pytest.mark.parametrize("family", generators.NATIVE)
def test_greedy_text_is_generates(tmp_path, family):
    engine = generators.native(generators.save_native(tmp_path / "m", family), threads=2)
    assert isinstance(engine.scheduler._runner, KernelRunner)
    generators.assert_greedy_alone_together_and_reused(engine)


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_the_integer_precisions_pass_the_probe_and_ignore_neighbours_and_reuse(tmp_path, precision):
    folder = generators.save_native(tmp_path / "m", "qwen3", initializer_range=0.02)
    engine, long = generators.native(folder, precision=precision), " ".join(PROMPTS[:7])
    assert engine.info.precision == precision
    alone = engine(long, max_new_tokens=12, cache_key="k")
    again, *_ = engine.run([generators.job(long, *PROMPTS, max_new_tokens=12, cache_key="k")])[0].predictions
    assert (again.text, again.cached_tokens >= 32) == (alone.text, True)
