"""An archive's compiled model serves without a compiler on a like machine, and harms no other."""

import json
import os
import subprocess
import zipfile

import pytest
import torch

import harness
import models
from answers import assert_right
from local import Local
from safeserve.cache import prebuilt, store
from safeserve.cli.main import main
from safeserve.core import machine
from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels

pytestmark = pytest.mark.slow
NO_COMPILER = {"CXX": "/no/such/g++"}
PRECISION = "int16" if Device().runs_kernels else "float32"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Its heads are wide enough for the attention kernel."""
    home = tmp_path_factory.mktemp("prebuilt")
    folder = models.save_classifier(home / "m", hidden_size=64, num_hidden_layers=1)
    flags = ["--compiled", "--compile=aot,eager", "--threads=1", f"--precision={PRECISION}"]
    assert main(["package", "--no-compare", str(folder), "-o", str(home / "m.mar"), *flags]) == 0
    return folder, home / "m.mar"


@pytest.fixture
def unpacked(packed, tmp_path):
    with zipfile.ZipFile(packed[1]) as archive:
        archive.extractall(tmp_path / "mar")
    return tmp_path / "mar/model", tmp_path / "mar/model/code" / prebuilt.FOLDER


def test_a_new_machine_serves_it_compiled_without_a_compiler(packed, tmp_path):
    assert (
        main(["package", "--no-compare", str(packed[1]), "-o", str(tmp_path / "model.tar.gz")]) == 0
    )  # as deploy does
    with harness.safeserve(
        tmp_path / "model.tar.gz", tmp_path, "--cache-dir", tmp_path / "c", env=NO_COMPILER
    ) as server:
        status = server.wait(settled=True)
        assert (status["mode"], status["precision"]) == ("aot", PRECISION), status
        assert (status["stack"]["cxx"], status["attempts"][0]["cached"]) == (None, True)
        for text in models.texts(5):
            assert_right(packed[0], text, server.post({"inputs": text}).json()[0])


def retrain(folder, _):
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:-4] + torch.zeros(1).numpy().tobytes())


def describe(carried, **changes):
    about = json.loads((carried / "machine.json").read_text())["about"] | changes
    models.edit_json(carried / "machine.json", about=about, sum=store.key(about))
    return about


def older_torch(_, carried):
    describe(carried, needs=describe(carried)["needs"] | {"torch": "2.9.0"})


@pytest.mark.parametrize(
    ("change", "chosen", "said"),
    [
        (retrain, {}, "built for weights"),
        (older_torch, {}, "built for torch 2.9.0 (here "),
        (None, {"batch_tokens": 64}, "built for batch_tokens 0 (here 64)"),
        (None, {"precision": "bfloat16"}, f"built in {PRECISION}, and the model runs in bfloat16"),
        (lambda _, carried: os.truncate(next(carried.rglob("*.so")), 1000), {}, "its files are damaged"),
        (lambda _, carried: os.truncate(carried / "machine.json", 9), {}, "machine.json is damaged"),
        (lambda _, carried: models.edit_json(carried / "machine.json", about={}), {}, "machine.json is damaged"),
        (lambda _, carried: models.edit_json(carried / "machine.json", format=99), {}, "from a later safeserve"),
    ],
)
def test_it_is_ignored_where_it_does_not_fit(unpacked, change, chosen, said):
    if change:
        change(*unpacked)
    served = Local(unpacked[0], **{"precision": PRECISION} | chosen)
    assert served.startup_report.prebuilt is None
    assert said in served.startup_report.warnings[-1]
    assert served({"inputs": "my card"})[0]["label"] in models.LABELS


@pytest.mark.parametrize(("flag", "fits"), [("avx10", False), ("md_clear_2", True)])
def test_only_the_instructions_make_a_cpu_another_kind(unpacked, monkeypatch, flag, fits):
    flags = machine.cpu_flags()
    monkeypatch.setattr(machine, "cpu_flags", lambda: [*flags, flag])
    assert bool(Local(unpacked[0], precision=PRECISION).startup_report.prebuilt) == fits


def test_auto_keeps_the_archives_precision_whatever_it_would_measure(unpacked, monkeypatch):
    (unpacked[1] / f"aot-{PRECISION}").rename(unpacked[1] / "aot-float32")
    describe(unpacked[1], precision="float32")
    monkeypatch.setattr(Device, "lower_precisions", lambda _: ["bfloat16"])
    monkeypatch.setattr(panels, "FEW_WEIGHTS", 0)
    served = Local(unpacked[0], precision="auto", trust_remote_code=True)
    assert (served.info.precisions, served.startup_report.prebuilt.precision) == ([], "float32")


def test_one_that_matches_and_does_not_load_leaves_eager_and_the_cause(unpacked, tmp_path):
    artifact = store.Artifact(unpacked[1], "aot", PRECISION)
    with artifact.building():
        (artifact.path / "model.so").write_text("not a library")
    command = [harness.BIN / "safeserve", "check", unpacked[0], "--json", "--no-compare", "--cache-dir", tmp_path / "c"]
    status = json.loads(subprocess.check_output(command, env=os.environ | NO_COMPILER))
    assert (status["mode"], status["attempts"][0]["outcome"]) == ("eager", "failed")
    assert "compiler" in status["attempts"][0]["cause"]  # so it went on to build its own


@pytest.mark.parametrize(
    ("modes", "cause"), [("auto", "aot did not pass here: no working C++ compiler"), ("off", "would not try")]
)
def test_no_archive_is_written_that_would_not_start_compiled(tiny, tmp_path, monkeypatch, capfd, modes, cause):
    monkeypatch.setenv("CXX", NO_COMPILER["CXX"])
    assert (
        main(["package", "--no-compare", str(tiny), "-o", str(tmp_path / "m.mar"), "--compiled", "--compile", modes])
        == 1
    )
    assert cause in capfd.readouterr().err
    assert not list(tmp_path.iterdir())
