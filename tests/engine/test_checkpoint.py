"""Whatever a training run left is served rightly, or refused by the file's name with the fix."""

import json
import os
import shutil
import subprocess
import sys

import joblib
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression

import models
from local import Local
from references import assert_close
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import inspect
from safeserve.cli.main import main
from safeserve.core.errors import FatalError

BODY = {"inputs": models.texts(6), "top_k": None}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def expected(tiny):
    return Local(tiny)(BODY)


@pytest.fixture(scope="module")
def setfit(tmp_path_factory):
    from sentence_transformers.sentence_transformer.modules import Dense

    folder = tmp_path_factory.mktemp("setfit") / "m"
    models.save_setfit(folder, LogisticRegression(), stages=[Dense(32, 16)])
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def remove(name):
    return lambda folder: (folder / name).unlink()


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def halve(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def configure(name="config.json", **changes):
    return lambda folder: models.edit_json(folder / name, **changes)


def reweigh(change):
    def apply(folder):
        weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        save_file(change(weights), folder / "model.safetensors", {"format": "pt"})

    return apply


def without(word):
    return reweigh(lambda weights: {name: each for name, each in weights.items() if word not in name})


def rename(change):
    return reweigh(lambda weights: {change(name): each for name, each in weights.items()})


def pickled(wrap=dict, **options):
    def apply(folder):
        torch.save(wrap(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin", **options)
        (folder / "model.safetensors").unlink()

    return apply


def shard(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    model.save_pretrained(folder.with_name("sharded"), max_shard_size="1MB")
    (folder / "model.safetensors").unlink()
    shutil.copytree(folder.with_name("sharded"), folder, dirs_exist_ok=True)


def nest(*paths):
    def apply(folder):
        inner = folder.rename(folder.with_name("inner"))
        for path in paths:
            shutil.copytree(inner, folder / path)
        (folder / "optimizer.pt").write_text("state")

    return apply


def roberta_tokenizer(folder):
    transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)


SHARD = "model-00002-of-00002.safetensors"
REFUSED = {
    "has weights, but it has no config.json": [remove("config.json")],
    "config.json cannot be read as JSON": [halve("config.json")],
    "config.json must hold a JSON object": [write("config.json", b"[]")],
    "config.json is a git-lfs pointer": [write("config.json", POINTER)],
    "has no model.safetensors": [remove("model.safetensors")],
    "model.safetensors is truncated: it is empty": [write("model.safetensors", b"")],
    "model.safetensors is truncated: it has": [halve("model.safetensors")],
    "model.safetensors is not a safetensors file": [write("model.safetensors", b"<html>Not found</html>")],
    "git lfs pull": [write("model.safetensors", POINTER)],
    "is a link to nothing": [remove("model.safetensors"), lambda at: (at / "model.safetensors").symlink_to("../blobs")],
    "pytorch_model.bin is truncated": [pickled(), halve("pytorch_model.bin")],
    "holds no weights by name": [pickled(lambda weights: {"epoch": 3, "state_dict": weights})],
    f"{SHARD} is missing": [shard, remove(SHARD)],
    f"{SHARD} is truncated": [shard, halve(SHARD)],
    "00002.safetensors is missing": [shard, remove(SHARD), remove("model.safetensors.index.json")],
    "holds several models: checkpoint-1, checkpoint-2": [nest("checkpoint-1", "checkpoint-2")],
    "has no tokenizer": [remove("tokenizer.json")],
    "tokenizer.json cannot be read as JSON": [halve("tokenizer.json")],
    "tokenizer.json is a git-lfs pointer": [write("tokenizer.json", POINTER)],
    "has 50,265 tokens, and the model's embedding has 30,522 rows": [roberta_tokenizer],
    "has no head for text-classification": [without("classifier")],
    "has 1 layers, and config.json has 2": [without("layer.1.")],
    "has 2 layers, and config.json has 1": [configure(num_hidden_layers=1)],
    "config.json has vocab_size 30,000": [configure(vocab_size=30000)],
    "has 2 labels, and the head has 3": [configure(id2label={"0": "a", "1": "b"})],
    "must number its labels from 0": [configure(id2label={"1": "a", "2": "b", "3": "c"})],
    "index_to_name.json has 1 labels": [configure(id2label=None), write("index_to_name.json", b'{"0": "a"}')],
    "names no architecture": [configure(architectures=None)],
    "which is for none of the tasks": [configure(architectures=["BertForMultipleChoice"])],
    "cannot vouch for its own model's code": [write("safeserve.json", b'{"trust_remote_code": true}')],
}
REFUSED_SETFIT = {
    "model_head.pkl cannot be read: it is missing": [remove("model_head.pkl")],
    "setfit would make an untrained one": [
        *map(remove, ("model_head.pkl", "config_setfit.json")),
        write("README.md", b"---\ntags:\n- setfit\n---\n"),
    ],
    "model_head.pkl is a git-lfs pointer": [write("model_head.pkl", POINTER)],
    "modules.json is missing": [remove("modules.json")],
    "1_Pooling/config.json is missing": [remove("1_Pooling/config.json")],
    "2_Dense/model.safetensors is truncated": [halve("2_Dense/model.safetensors")],
}


@pytest.mark.parametrize("cause", [*REFUSED, *REFUSED_SETFIT])
def test_preflight_names_the_file_and_the_fault(tiny, setfit, tmp_path, capfd, cause):
    folder = shutil.copytree(tiny if cause in REFUSED else setfit, tmp_path / "model")
    for fault in (REFUSED | REFUSED_SETFIT)[cause]:
        fault(folder)
    with pytest.raises(FatalError):  # so no engine is needed to find it
        inspect(folder).chosen({})
    assert main(["check", str(folder), "--json"]) == 1
    output, log = capfd.readouterr()
    assert cause in json.loads(output)["error"]
    assert "Traceback" not in log


def test_preflight_imports_no_tensor_library(folder):
    pickled()(folder)
    script = (
        "import sys, pathlib; from safeserve.checkpoint.folder import inspect; "
        "inspect(pathlib.Path(sys.argv[1])).chosen({}); print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ([nest("model")], None),
        ([nest("opt/ml/model"), lambda at: (at / "._model").mkdir()], None),
        ([pickled()], None),
        ([pickled(_use_new_zipfile_serialization=False)], None),
        ([shard], None),
        (
            [
                write(
                    "modules.json",
                    json.dumps([{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1"}]).encode(),
                )
            ],
            None,
        ),
        ([shard, remove("model.safetensors.index.json")], "has no index"),
        ([rename("_orig_mod.{}".format)], "saved while compiled"),
        ([rename(lambda name: name.replace("encoder.", "encoder._orig_mod.")), pickled()], "saved while compiled"),
        ([rename("module.{}".format)], "DataParallel"),
        ([reweigh(lambda weights: weights | {"cls.predictions.bias": torch.zeros(3)})], None),
        ([reweigh(lambda weights: weights | {"crf.transitions": torch.zeros(3)})], "not used, such as crf.transitions"),
        (
            [
                configure(id2label=None),
                write("index_to_name.json", json.dumps(dict(enumerate(models.LABELS))).encode()),
            ],
            None,
        ),
    ],
)
def test_what_is_unambiguous_is_repaired(folder, expected, faults, said):
    for fault in faults:
        fault(folder)
    served = Local(folder)
    assert_close(served(BODY), expected)
    assert [said in each for each in served.info.warnings] == [True] * bool(said)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            without("layer.1.output.dense.bias"),
            r"lacks bert.encoder.layer.1.output.dense.bias, .* would be random",
        ),
        (configure(intermediate_size=48), "and 5 more, or has another shape"),
        (
            reweigh(
                lambda weights: weights | {f"bert.encoder.layer.{n}.adapter.weight": torch.ones(2) for n in (0, 1)}
            ),
            "has 2 weights that config.json has no place for",
        ),
        (configure(model_type="future"), "has model_type future, which transformers .* does not know"),
        (reweigh(lambda weights: weights | {"classifier.bias": torch.full((3,), torch.nan)}), "hold NaN"),
    ],
)
def test_loading_refuses_what_headers_cannot_show(folder, fault, cause):
    fault(folder)
    with pytest.raises(FatalError, match=cause):
        Local(folder)


def test_a_config_cannot_point_at_weights_that_are_not_proven(folder):
    shutil.copy(folder / "model.safetensors", folder / "other.safetensors")
    models.edit_json(folder / "config.json", transformers_weights="other.safetensors")
    with pytest.raises(FatalError, match=r"names other weights, other\.safetensors"):
        inspect(folder)


def test_an_unfitted_head_and_too_few_labels_are_refused(setfit, tmp_path):
    folder = shutil.copytree(setfit, tmp_path / "m")
    models.edit_json(folder / "config_setfit.json", labels=["a", "b"])
    with pytest.raises(FatalError, match="has 2 labels, and the head predicts classes 0 to 2"):
        Local(folder)
    joblib.dump(LogisticRegression(), folder / "model_head.pkl")
    with pytest.raises(FatalError, match=r"model_head.pkl cannot predict \(NotFittedError"):
        Local(folder)
    assert len(Local(folder, task="feature-extraction")({"inputs": "a"})[0]) == 16


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class OwnForSequenceClassification(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_that_is_asked_for(folder, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark := tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnForSequenceClassification"}
    models.edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(FatalError, match="set trust_remote_code"):
        Local(folder)
    assert not mark.exists()
    assert_close(Local(folder, trust_remote_code=True)(BODY), expected)
    assert mark.exists()


def test_a_file_that_would_be_read_in_place_of_a_proven_one_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    proven = identity.take(inspect(folder))
    (folder / "index_to_name.json").write_text("{}")
    with pytest.raises(FatalError, match=r"index_to_name\.json has been added"):
        identity.check_no_new_files(proven, inspect(folder))
    with pytest.raises(FatalError, match="changed while the model was being loaded"), identity.unchanged(proven):
        (folder / "config.json").write_text("{}")
