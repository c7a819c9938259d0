"""Real models in int16 and int8, and the choice that `auto` makes."""

import pytest
import torch

import harness
import models
from answers import assert_right
from local import Local
from safeserve.core import machine
from safeserve.engine.device import Device
from safeserve.engine.native.kernels import levels, panels

TEXTS = ["How to create policy?", "Send me the PDF.", *models.texts(6)]


needs_avx2 = pytest.mark.skipif(not Device().runs_kernels, reason="the kernel needs AVX2")


@needs_avx2
@pytest.mark.parametrize(
    ("flags", "weights", "tried"),
    [
        ("avx2 avx512_bf16", 0.02, ["int16"]),
        ("avx512_bf16", 0.02, ["bfloat16"]),  # a CPU that has no kernels
        ("avx2 amx_bf16", 0.02, ["bfloat16"]),
        ("avx2 amx_bf16", 0.6, ["bfloat16", "int16"]),  # which bfloat16 rounds too coarsely
    ],
)
def test_auto_puts_int16_before_bfloat16_except_on_amx(tmp_path, monkeypatch, flags, weights, tried):
    monkeypatch.setattr(machine, "cpu_flags", lambda: ["x86_64", "fma", *flags.split()])
    monkeypatch.setattr(panels, "FEW_WEIGHTS", 0)
    info = Local(
        models.save_classifier(tmp_path / "m", initializer_range=weights), precision="auto", compile="aot"
    ).info
    assert ([each.precision for each in info.precisions], info.precision) == (tried, tried[-1])


@pytest.mark.parametrize(("precision", "most"), [pytest.param("int16", 0.005, marks=needs_avx2), ("int8", 0.2)])
def test_an_encoder_reports_its_error_and_keeps_its_answers(demo, tmp_path, precision, most):
    served = Local(demo, precision=precision, cache_dir=tmp_path)
    [trial] = served.info.precisions
    assert (served.info.precision, trial.outcome) == (precision, "passed")
    assert 1e-5 < trial.error < most
    assert f"{precision} moves the output by" in served.info.warnings[0]
    for text, answer in zip(TEXTS, served({"inputs": TEXTS}), strict=True):
        assert_right(demo, text, answer, most / 10)


def test_a_generator_in_int8_chooses_tokens_that_float32_finds_nearly_as_likely(tmp_path):
    """The texts themselves part at the first near-tie, so each token is judged after the ones before it."""
    folder = models.downloaded(models.DISTILGPT2)
    served, stock = Local(folder, precision="int8", cache_dir=tmp_path), models.Reference(folder)
    assert (served.info.precision, served.info.layout) == ("int8", "pooled")
    shortfalls = []
    for prompt in ("The President of the United", "Once upon a time", "To open an account, you need", "In 1969,"):
        [answer] = served({"inputs": prompt, "max_new_tokens": 16, "min_new_tokens": 16, "details": True})
        ids, new = stock.tokenizer(prompt).input_ids, [token["id"] for token in answer["details"]["tokens"]]
        with torch.no_grad():
            logits = stock.model(torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1]
        logits[:, stock.tokenizer.eos_token_id] = -torch.inf
        shortfalls += (logits.max(dim=1).values - logits[range(16), new]).tolist()
    assert max(shortfalls) < 1
    assert shortfalls.count(0) >= 0.8 * len(shortfalls)


@needs_avx2
def test_a_checkout_whose_sources_are_newer_than_its_kernels_does_not_load_them(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(levels, "_source_bytes", lambda: b"edited")
    served = Local(demo, precision="int16", cache_dir=tmp_path)
    assert (served.info.precisions[0].outcome, served.startup_report.backend) == ("failed", None)
    assert "pip install -e ." in served.info.precisions[0].cause


@pytest.mark.large
@pytest.mark.parametrize("generator", [False, True])
def test_int8_compiles(demo, tmp_path, generator):
    with harness.safeserve(
        models.DISTILGPT2 if generator else demo, tmp_path, "--precision=int8", "--compile=aot"
    ) as server:
        status = server.wait(settled=True)
        assert (status["precision"], status["mode"]) == ("int8", "aot"), status
        [answer] = server.post({"inputs": TEXTS[0]}).json()
        if generator:
            assert len(answer["generated_text"].removeprefix(TEXTS[0])) > 100
        else:
            assert_right(demo, TEXTS[0], answer, 0.02)
