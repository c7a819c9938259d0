"""The cache's files: their checksums, their owner and their age."""

import os
import time

import pytest

from safeserve.cache import store


@pytest.mark.parametrize("name", ["model.so", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data.replace(b"0", b"1"), lambda _: b""])
def test_any_change_to_an_artifact_shows(tmp_path, name, damage):
    artifact = store.Artifact(tmp_path / "v1" / "key", "aot", "float32")
    with artifact.locked(lambda: None), artifact.building():
        (artifact.path / "model.so").write_bytes(b"0123456789")
        assert not artifact.intact()
    assert artifact.intact()
    (artifact.path / name).write_bytes(damage((artifact.path / name).read_bytes()))
    assert not artifact.intact()


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path):
    assert store.problem_with(tmp_path) is None
    (tmp_path / store.FORMAT).chmod(0o777)
    assert store.problem_with(tmp_path) == "other users can write to it"


def test_a_root_that_others_could_swap_is_refused(tmp_path):
    for name, mode in (("open", 0o777), ("sticky", 0o1777), ("private", 0o700)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    (tmp_path / "link").symlink_to(tmp_path / "private")
    assert store.problem_with(tmp_path / "open") == "other users can write to it"
    assert "a link" in store.problem_with(tmp_path / "link")
    assert (store.problem_with(tmp_path / "sticky"), store.problem_with(tmp_path / "private")) == (None, None)


def test_a_build_removes_the_entries_that_nobody_has_used_for_30_days(tmp_path):
    def build(name):
        artifact = store.Artifact(tmp_path / "v1" / name, "aot", "float32")
        with artifact.locked(lambda: None), artifact.building():
            (artifact.path / "model.so").write_bytes(b"0")
        return artifact

    ages = {"a" * 24: 31, "b" * 24: 31, "c" * 24: 29, "not-ours": 99}
    artifacts = {name: build(name) for name in ages}
    for name, days in ages.items():
        os.utime(tmp_path / "v1" / name, (time.time() - days * 86400,) * 2)
    assert artifacts["b" * 24].intact()  # as a start does when it uses the entry
    store.trim(build("d" * 24).path.parent, 2**30)
    assert sorted(each.name[0] for each in (tmp_path / "v1").iterdir() if each.is_dir()) == ["b", "c", "d", "n"]


def test_the_least_recently_used_entries_go_until_the_rest_fit(tmp_path):
    for age, name in enumerate("dacb"):
        (entry := tmp_path / (name * 24)).mkdir()
        (entry / "native.arrays").write_bytes(bytes(100))
        os.utime(entry, (time.time() - age,) * 2)
    store.trim(tmp_path / ("b" * 24), 350)  # The one that was just written stays, whatever its date.
    assert sorted(each.name[0] for each in tmp_path.iterdir()) == ["a", "b", "d"]


def test_another_models_verdicts_do_not_count(tmp_path):
    store.VerdictStore(tmp_path / "a").write("precision", "int16")
    assert store.VerdictStore(tmp_path / "a").read() == {"precision": "int16"}
    assert store.VerdictStore((tmp_path / "a").rename(tmp_path / "b")).read() == {}
