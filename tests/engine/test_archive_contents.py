"""An archive gets the model and its code, and nothing else of the folder's."""

import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Router, Transformer

import models
from safeserve.cli.main import main

PRIVATE = [
    *("train.csv", ".env", "train.py", "README.md", "wandb_config.json", "vocabulary_of_customers.txt"),
    *("eval/predictions.json", "data/config.json", "trainer_state.json", "pytorch_model.bin", "calibration.json"),
    *("code/.env", "code/production.env", "code/.git/config", "code/lib/.aws/credentials", "code/venv/pyvenv.cfg"),
]
NEEDED = ["LICENSE", "index_to_name.json", "code/labels.csv", "code/requirements.txt", "code/lib/.libs/blas.so"]


def packed(folder, output, *flags):
    assert main(["package", str(folder), "-o", str(output), "--no-compare", "--compile=off", *flags]) == 0
    if output.suffix == ".mar":
        with zipfile.ZipFile(output) as archive:
            return {name.removeprefix("model/") for name in archive.namelist() if name.startswith("model/")}
    with tarfile.open(output) as archive:
        names = {each.name for each in archive if each.isfile() and not each.name.startswith("code/safeserve/")}
        return names - {"safeserve-archive.json", "code/inference.py"}


def add(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("name", ["m.mar", "model.tar.gz"])
def test_data_and_secrets_stay_behind_and_are_listed(tiny, tmp_path, capsys, name):
    folder = shutil.copytree(tiny, tmp_path / "m")
    add(folder, dict.fromkeys(PRIVATE + NEEDED, '{"0": "a", "1": "b", "2": "c"}'))
    assert packed(folder, tmp_path / name) == {"safeserve.json", *NEEDED, *(each.name for each in tiny.iterdir())}
    listed = re.search(r"Left out.*?: (.*)\.\n", capsys.readouterr().out)[1].split(", ")
    assert [each for each in PRIVATE if not each.startswith(tuple(listed))] == []
    assert "code/.git/" in listed


def test_the_models_own_classes_go_along_with_what_they_import(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    models.edit_json(
        folder / "config.json", auto_map={"AutoModel": "modeling.Model", "AutoConfig": "a/b--other.Config"}
    )
    add(folder, {"modeling.py": "from .layers import Block", "layers.py": "from . import norms", "norms.py": ""})
    add(folder, {"train.py": "import modeling", "backend.py": ""})
    found = packed(folder, tmp_path / "m.mar", "--compile=backend:compile,eager")
    assert {name for name in found if name.endswith(".py")} == {"modeling.py", "layers.py", "norms.py", "backend.py"}


def test_a_vocabulary_that_the_models_own_tokenizer_reads_goes_along(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    models.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    add(folder, {"own.py": "FILES = ['pieces.tsv', '.env']", "pieces.tsv": "a", ".env": "a", "train.tsv": "a"})
    assert packed(folder, tmp_path / "m.mar") & {"pieces.tsv", ".env", "train.tsv"} == {"pieces.tsv"}


@pytest.mark.parametrize("config", ["router_config.json", "config.json"], ids=["new", "before version 5"])
def test_a_routers_modules_go_along(tmp_path, config):
    body = Transformer(str(models.save_classifier(tmp_path / "body")))
    router = Router.for_query_document([body, Pooling(32)], [body, Pooling(32), Dense(32, 32)])
    router.save_in_root = False
    SentenceTransformer(modules=[router], device="cpu").save(str(folder := tmp_path / "m"))
    [path] = folder.rglob("router_config.json")
    path.rename(path.with_name(config))
    saved = {str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()}
    assert saved - packed(folder, tmp_path / "m.mar") == {"README.md"}


def test_every_name_that_a_tokenizer_saves_is_known():
    from safeserve.checkpoint.contents import is_model_file

    names = set()
    for path in Path(transformers.__file__).parent.rglob("tokenization*.py"):
        for table in re.findall(r"(?is)vocab_files_names\w* = \{(.*?)\}", path.read_text()):
            names.update(re.findall(r':\s*"([^"]+)"', table))
    assert len(names) > 15
    assert [name for name in names if not is_model_file(name)] == []
