"""Whatever was written against the release at ac84f5f, or stored with it, still works."""

import json
import shutil
from pathlib import Path

import pytest

import safeserve
from release import test_release as first_tests
from release import user as first
from release.ac84f5f import calls, user
from release.test_release import assert_holds

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def test_the_built_in_servers_routes(tmp_path):
    found = user.routes(tmp_path)
    assert_holds(RECORDED["replies"], found["replies"], "replies")
    for path, old in RECORDED["keys"].items():
        assert set(old) <= set(found["keys"][path]), path


@pytest.mark.parametrize("arguments", calls.COMMAND_LINES, ids=lambda each: " ".join(each[:3]))
def test_flags(arguments, tmp_path):
    first_tests.test_flags(arguments, tmp_path)


def test_the_stored_settings(tmp_path):
    model = shutil.copytree(first.STORED / "models/generator", tmp_path / "model")
    shutil.copy(user.STORED / "safeserve.json", model)
    with safeserve.load(model, compile="off") as generator:
        asked = [generator.predict("my card " * 12, max_new_tokens=1, details=True)[0] for _ in range(2)]
    assert [each["details"]["cached_tokens"] for each in asked] == [0, 16]  # It has prefix_cache set to true.


def test_load_and_its_errors():
    with safeserve.load(user.STORED / "router", compile="off") as router, pytest.raises(safeserve.RequestError):
        router.predict(None)
    with pytest.raises(safeserve.FatalError):
        safeserve.load("./missing")


def test_the_stored_calibration_applies(tmp_path):
    assert_holds(RECORDED["evaluated"], user.evaluated(tmp_path), "eval")


def test_the_archive_starts_natively_with_no_compiler_and_keeps_its_calibration(tmp_path, monkeypatch):
    for compiler in ("CC", "CXX"):
        monkeypatch.setenv(compiler, "/nonexistent")
    answers, status = user.loaded(user.STORED / "native.tar.gz", cache_dir=tmp_path)
    assert_holds(RECORDED["loaded"], answers, "answers")
    assert (status["model_version"], status["mode"], status["proof"]) == ("3", "native", "stock")


def test_a_half_finished_predict_goes_on(tmp_path):
    shutil.copy(user.STORED / "labelled.csv.partial", tmp_path)
    done = first.run(tmp_path, "predict", user.STORED / "router", user.STORED / "tickets.csv", "-o", "labelled.csv")
    assert (done.returncode, "resuming after 512 rows" in done.stderr) == (0, True), done.stderr
    assert_holds(user.rows(user.STORED / "labelled.csv"), user.rows(tmp_path / "labelled.csv"), "rows")
