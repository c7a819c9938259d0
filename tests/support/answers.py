"""Checks a classifier's answer against its own library's."""

import functools

import pytest

from safeserve.core import machine


@functools.cache
def reference_for(folder):
    """Each label's score for a text, from the model's own library."""
    if (folder / "model_head.pkl").exists():
        from setfit import SetFitModel

        model = SetFitModel.from_pretrained(str(folder))
        return functools.cache(lambda text: dict(zip(model.labels, model.predict_proba(text).tolist(), strict=True)))
    import transformers

    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None, truncation=True, device="cpu")
    return functools.cache(lambda text: {each["label"]: each["score"] for each in pipeline([text])[0]})


def _tolerance(folder):
    """Tight enough to catch an answer that belongs to another text. A tiny model always stays in float32."""
    if not (folder / "model_head.pkl").exists():
        return 1e-4
    flags = machine.cpu_flags()
    return 0.002 if "avx2" in flags and "amx_bf16" not in flags else 0.02  # int16, or else bfloat16


def assert_right(folder, text, answer, tolerance=None):
    tolerance = tolerance or _tolerance(folder)
    expected = reference_for(folder)(text)
    assert answer["score"] == pytest.approx(expected[answer["label"]], abs=tolerance)
    assert answer["score"] >= max(expected.values()) - 2 * tolerance


def assert_all_right(folder, calls, tolerance=None):
    assert calls
    for call in calls:
        assert call.response.status == 200, call.response
        [answer] = call.response.json()
        assert_right(folder, call.text, answer, tolerance)
