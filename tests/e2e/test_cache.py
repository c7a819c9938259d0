"""A cache that is shared, truncated, unusable or full costs only time."""

import json
import os
import resource
import shutil
import subprocess

import pytest

import harness
import models
from safeserve.cache import store


def check(model, root, *flags, **options):
    command = [harness.BIN / "safeserve", "check", model, "--json", "--no-compare", "--cache-dir", root]
    command += flags or ["--compile=aot"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def first_attempt(process):
    output, log = process.communicate(timeout=900)
    assert process.returncode == 0, log
    return json.loads(output)["attempts"][0]


@pytest.fixture(scope="module")
def filled(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    return root, [first_attempt(process) for process in [check(tiny, root), check(tiny, root)]]


@pytest.mark.slow
def test_two_starts_at_once_compile_once(filled):
    outcomes = sorted((each["mode"], each["outcome"], each["cached"]) for each in filled[1])
    assert outcomes == [("aot", "passed", False), ("aot", "passed", True)]


@pytest.mark.slow
def test_a_truncated_cache_on_a_full_disk_is_built_again_elsewhere(filled, tiny, tmp_path):
    root = shutil.copytree(filled[0], tmp_path / "cache")
    [library], [lock] = root.rglob("*.so"), root.rglob("build.lock")
    os.truncate(library, library.stat().st_size // 2)
    # The compiler meets the error of a full disk, but only in this folder.
    (tmp_path / "g++").write_text(
        f'#!/bin/sh\ncase "$*" in *{lock.parent}*kernel*) echo x >/dev/full || /bin/echo x >/dev/full; exit 1;; esac\n'
        'exec /usr/bin/g++ "$@"\n'
    )
    (tmp_path / "g++").chmod(0o755)
    process = check(tiny, root, env=os.environ | {"PATH": f"{tmp_path}:/usr/bin:/bin", "TMPDIR": str(tmp_path)})
    attempt = first_attempt(process)
    assert (attempt["mode"], attempt["outcome"], attempt["cached"]) == ("aot", "passed", False)
    assert list(tmp_path.glob("safeserve-cache-*/v1/*/aot-*/*.so"))


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_one(filled, tiny, tmp_path):
    shutil.copytree(filled[0], tmp_path / store.fallback_root().name)  # spares this test a build
    output, log = check(tiny, "/proc/safeserve", env=os.environ | {"TMPDIR": str(tmp_path)}).communicate(timeout=900)
    assert json.loads(output)["mode"] == "aot"
    assert "/proc/safeserve is unusable" in log


def test_with_nowhere_to_write_it_serves_eagerly(tiny, tmp_path):
    process = check(tiny, tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4)))
    attempt = first_attempt(process)
    assert (attempt["outcome"], attempt["cause"]) == ("skipped", "there is no usable folder to compile in")


@pytest.mark.slow
def test_torch_compile_is_cached_too(tmp_path):
    tiny = models.save_classifier(tmp_path / "m", num_hidden_layers=1)
    cold = first_attempt(check(tiny, tmp_path, "--compile=default,eager"))
    libraries = {path: path.stat().st_mtime for path in tmp_path.rglob("*.so")}
    warm = first_attempt(check(tiny, tmp_path, "--compile=default,eager"))
    assert [(each["outcome"], each["cached"]) for each in (cold, warm)] == [("passed", False), ("passed", True)]
    assert libraries
    assert {path: path.stat().st_mtime for path in tmp_path.rglob("*.so")} == libraries
