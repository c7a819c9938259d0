"""Integer precisions are measured before they serve, and give way when they fail."""

import pytest

import models
from local import Local
from safeserve.engine.device import Device
from safeserve.engine.stock import quantize
from safeserve.ipc.messages import Plan

TEXTS = ["How to create policy?", "Send me the PDF.", *models.texts(6)]


@pytest.mark.parametrize("generator", [False, True])
def test_int8_that_is_too_far_off_leaves_no_trace_and_is_not_tried_again(tmp_path, monkeypatch, generator):
    if generator:
        folder, body = models.save_generator(tmp_path / "m", "llama", initializer_range=1.0), {"max_new_tokens": 9}
    else:
        folder, body = models.save_classifier(tmp_path / "m", initializer_range=2.0), {}
    monkeypatch.setattr(Device, "lower_precisions", lambda _: [])
    served = Local(folder, precision="int8")
    assert served.info.precision == "float32"
    assert "int8 is not used, and the model runs in float32: it moves the output by" in served.info.warnings[-1]
    assert served({"inputs": TEXTS, **body}) == Local(folder)({"inputs": TEXTS, **body})

    tried = []
    monkeypatch.setattr(quantize, "KernelLinear", lambda *_: tried.append(1) or 1 / 0)
    assert (Local(folder, precision="int8").info.precisions[0].cached, tried) == (True, [])
    again = Local(folder, Plan("eager", remember=False), precision="int8")  # as `safeserve check` starts
    assert (again.info.precisions[0].cause, tried) == ("ZeroDivisionError: division by zero", [1])
