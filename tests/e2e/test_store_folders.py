"""Folders in a model store that are written over in place."""

import os
import shutil
import signal
import types

import pytest
from sklearn.linear_model import LogisticRegression

import builtin
import harness
import models
from answers import assert_right
from builtin import call
from safeserve.core.errors import FatalError
from safeserve.hosts.builtin.version import Origin, Version, take_stamp

ASK = {"inputs": "where is my card"}


def assert_answers_as(folder, server):
    reply = call(server, "/predictions/m", ASK)
    assert reply.status == 200, reply
    assert_right(folder, ASK["inputs"], reply.json()[0], 1e-4)


def test_a_new_body_is_not_served_under_the_old_head(tmp_path):
    old, new, store = tmp_path / "old", tmp_path / "new", tmp_path / "store"
    models.save_setfit(old, LogisticRegression())
    models.save_setfit(new, LogisticRegression(), pooling="max")
    for name in ("m", "unasked"):
        shutil.copytree(old, store / name)
    with builtin.serve(tmp_path, "--model-store", store, "--compile=off") as server:
        assert_answers_as(old, server)
        before = builtin.status(server, "m")["model_version"]
        for name in ("unasked", "m"):
            shutil.copytree(new, store / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model_head.pkl"))
        harness.wait_for(
            lambda: (now := builtin.status(server, "m"))["update_error"] or now["model_version"] != before, 120, "news"
        )
        assert_answers_as(old, server)
        assert "has changed and model_head.pkl has not" in builtin.status(server, "m")["update_error"]
        assert "parts of two versions" in call(server, "/predictions/unasked", ASK).message
        shutil.copy(new / "model_head.pkl", store / "m")
        builtin.wait(server, "m", update_error=None)
        assert_answers_as(new, server)


def test_a_folder_of_any_size_outlives_its_files(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "store/m")
    (folder / "code").mkdir()
    with (folder / "code/table.bin").open("wb") as large:
        large.truncate(2**31 + 1)
    with builtin.serve(tmp_path, "--model-store", folder.parent, "--compile=off") as server:
        engine = builtin.status(server, "m")["engine_pid"]
        (folder / "model.safetensors").write_bytes(b"overwritten")
        os.kill(engine, signal.SIGKILL)
        assert_answers_as(tiny, server)


def test_a_folder_that_cannot_be_copied_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**6))
    with pytest.raises(FatalError, match="TMPDIR has 1 MB free"):
        Version(Origin(str(tiny), take_stamp(tiny)), {}, {})
