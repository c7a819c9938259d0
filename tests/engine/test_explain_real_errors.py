"""`explain` on the tracebacks that the installed libraries really give, rather than on logs written for it."""

import io
import os
import shutil
import traceback

import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import models
from safeserve.tools.diagnosis.explain import explain


def load(folder):
    return transformers.AutoModel.from_pretrained(folder)


def truncated_weights(folder):
    os.truncate(folder / "model.safetensors", 5000)
    load(folder)


def missing_weights(folder):
    (folder / "model.safetensors").unlink()
    load(folder)


def unknown_architecture(folder):
    models.edit_json(folder / "config.json", model_type="bert9")
    load(folder)


def pickled_class(folder):
    torch.save(LogisticRegression(), folder / "head.pt")
    torch.load(folder / "head.pt")


def no_pad_token(_):
    transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2)(["a", "a b"], padding=True)


FAULTS = {
    "truncated-file": truncated_weights,
    "files-missing": missing_weights,
    "architecture-unknown": unknown_architecture,
    "weights-only": pickled_class,
    "no-pad-token": no_pad_token,
    "path-taken-for-hub-id": lambda folder: load(str(folder / "no/such/folder")),
    "index-out-of-range-on-cpu": lambda folder: load(folder)(torch.tensor([[10**6]])),
    "text-too-long": lambda folder: load(folder)(torch.ones(1, 99, dtype=torch.long)),
    "not-a-text": lambda folder: transformers.AutoTokenizer.from_pretrained(folder)([None]),
    "head-not-fitted": lambda _: LogisticRegression().predict([[1]]),
    "zero-temperature": lambda _: transformers.TemperatureLogitsWarper(0.0),
    "shape-mismatch": lambda _: torch.nn.Linear(2, 2).load_state_dict(torch.nn.Linear(3, 3).state_dict()),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named(tiny, tmp_path, name):
    with pytest.raises(Exception) as caught:
        FAULTS[name](shutil.copytree(tiny, tmp_path / "model"))
    log = "".join(traceback.format_exception(caught.value))
    assert explain(io.BufferedReader(io.BytesIO(log.encode()))).root.entry.name == name, log[-600:]
