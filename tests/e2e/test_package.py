"""The .mar on plain TorchServe, where safeserve is not installed; and safeserve installed away from its checkout."""

import json
import shutil
import subprocess
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

import harness
from answers import assert_right
from harness import free_port
from paths import ROOT
from safeserve.archives.source import open_model
from safeserve.cli.main import main
from safeserve.core.errors import FatalError


def without_safeserve(folder):
    """An environment with our dependencies. A folder that a .pth file names has its own .pth files ignored."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "safeserve" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(borrowed))
    python = folder / "bin" / "python"
    assert subprocess.run([python, "-c", "import safeserve"], capture_output=True, cwd=folder).returncode == 1
    return python


@pytest.mark.parametrize(
    "config",
    [pytest.param("", marks=pytest.mark.slow), (ROOT / "config.properties").read_text()],
    ids=["defaults", "ours"],
)
def test_plain_torchserve_serves_the_archive(demo, tmp_path, config):
    python, port = without_safeserve(tmp_path / "venv"), free_port()
    assert (
        main(["package", "--no-compare", str(demo), "-o", str(tmp_path / "model_store/demo.mar"), "--compile=off"]) == 0
    )
    (tmp_path / "config.properties").write_text(config + harness.port_properties(port))
    arguments = "--ts-config config.properties" if config else "--model-store model_store --models demo.mar"
    command = [python, harness.BIN / "torchserve", "--start", "--foreground", "--ncs", *arguments.split()]
    with harness.Server(command, port, tmp_path, {"TMPDIR": str(tmp_path), "TEMP": str(tmp_path)}) as server:
        assert harness.wait_for(lambda: server.get("/ping").status, 120, "the port") == 400  # token auth
        key = {"Authorization": "Bearer " + json.loads((tmp_path / "key_file.json").read_text())["inference"]["key"]}
        assert server.post(b'{"inputs": "ma\xf1ana"}', "/predictions/demo", key).status == 400
        assert_right(demo, "my policy", server.post({"inputs": "my policy"}, "/predictions/demo", key).json()[0])
        assert server.post({"safeserve": "status"}, "/predictions/demo", key).json()["ladder"] == ["eager"]


@pytest.mark.parametrize("name", ["m.mar", "model.tar.gz"])
def test_an_archive_is_reproducible_and_keeps_its_settings_but_not_the_training_run(tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    (folder / "optimizer.pt").write_text("state")
    for place, source in (("a", folder), ("b", tmp_path / "a" / name)):  # The second is made from the first.
        assert (
            main(
                [
                    "package",
                    "--no-compare",
                    str(source),
                    "-o",
                    str(tmp_path / place / name),
                    *["--max-texts=9"] * (place == "a"),
                ]
            )
            == 0
        )
    assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    with open_model(str(tmp_path / "a" / name)) as source:
        assert json.loads((source.checkpoint.root / "safeserve.json").read_text()) == {"version": 1, "max_texts": 9}
        assert {path.name for path in source.checkpoint.root.iterdir()} - {"code", "safeserve-archive.json"} == {
            "safeserve.json",
            *(p.name for p in tiny.iterdir()),
        }


def test_a_tar_with_a_changed_byte_is_refused(tiny, tmp_path):
    path = tmp_path / "model.tar.gz"
    assert main(["package", "--no-compare", str(tiny), "-o", str(path)]) == 0
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(FatalError, match="cannot be unpacked"), open_model(str(path)):
        pass


def test_code_beside_a_nested_model_is_kept_and_a_transform_fn_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "in/model")
    (code := tmp_path / "in/code").mkdir()
    (code / "inference.py").write_text("from helpers import input_fn")
    (code / "helpers.py").write_text("")
    command = ["package", "--no-compare", str(tmp_path / "in"), "-o", str(tmp_path / "model.tar.gz")]
    assert main(command) == 0
    with tarfile.open(tmp_path / "model.tar.gz") as archive:
        assert {"code/hooks.py", "code/helpers.py", "config.json"} <= set(archive.getnames())
    (code / "inference.py").write_text("def transform_fn(): pass")
    assert main(command) == 1


def test_a_tarred_folder_opens(tiny, tmp_path):
    with tarfile.open(tmp_path / "my model.tar.gz", "w:gz") as archive:
        archive.add(tiny, "./model")
    with open_model(str(tmp_path / "my model.tar.gz")) as source:
        assert source.name == "my_model"
        assert (source.checkpoint.root / "model.safetensors").read_bytes() == (tiny / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("../escaped", "", "leads outside it"),
        ("MAR-INF/MANIFEST.json", '{"safeserve": {"format": 99}}', "Upgrade safeserve"),
        ("safeserve-archive.json", '{"safeserve": {"format": 99}}', "Upgrade safeserve"),
        ("notes.txt", "", "has no config.json"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, name, content, cause):
    with zipfile.ZipFile(tmp_path / "m.mar", "w") as archive:
        archive.writestr(name, content)
    with pytest.raises(FatalError, match=cause), open_model(str(tmp_path / "m.mar")):
        pass


def test_a_hub_id_is_fetched():
    with open_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english") as source:
        assert json.loads((source.checkpoint.root / "config.json").read_text())["id2label"]["1"] == "POSITIVE"
