"""What stays in the cache and in $TMPDIR."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.numpy

import harness
import models
import natives
import safeserve
from safeserve.cache import array_file

SAFESERVE = harness.BIN / "safeserve"


def cached(cache, least=0):
    return [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size > least]


def weights_in(cache):
    return [path for path in cache.rglob("*.arrays") if "words" in array_file.read(path).arrays]


def nudge(folder):
    """Another version, whose answers the probe could not tell from this one's."""
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["bert.embeddings.word_embeddings.weight"][2000:2010] += 1
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_weights_are_kept_once_whatever_else_differs(tiny, tmp_path):
    folder, cache = shutil.copytree(tiny, tmp_path / "m"), tmp_path / "cache"
    natives.serve(folder, cache_dir=str(cache))
    models.edit_json(folder / "tokenizer_config.json", comment="as with a calibration, the files' digest changes")
    natives.serve(folder, cache_dir=str(cache))
    natives.record(folder, max_input_tokens=20)
    natives.start(folder, cache_dir=str(cache), max_input_tokens=20)
    assert len(weights_in(cache)) == 1


def test_a_file_in_another_models_place_is_not_used(tiny, tmp_path):
    one, other, cache = shutil.copytree(tiny, tmp_path / "a"), shutil.copytree(tiny, tmp_path / "b"), tmp_path / "cache"
    nudge(other)
    body = {"inputs": models.tokenizer().decode(range(2000, 2010))}
    before = [natives.serve(folder, cache_dir=str(cache))(body) for folder in (one, other)]
    assert before[0] != before[1]
    first, second = weights_in(cache)
    first.rename(tmp_path / "aside")
    second.rename(first)
    (tmp_path / "aside").rename(second)
    assert [natives.start(folder, cache_dir=str(cache))(body) for folder in (one, other)] == before


def test_after_thirty_versions_the_cache_is_within_its_size_and_nothing_dead_is_left(tiny, tmp_path):
    folder, cache, scratch = shutil.copytree(tiny, tmp_path / "m"), tmp_path / "cache", tmp_path / "tmp"
    scratch.mkdir()
    env = os.environ | {"TMPDIR": str(scratch), "SAFESERVE_CACHE_DIR": str(cache), "SAFESERVE_CACHE_SIZE": "15MB"}
    program = "import os, sys, safeserve; print(safeserve.load(sys.argv[1]).status()['mode'], flush=True); "
    for version in range(30):
        nudge(folder)
        natives.record(folder)
        killed = "model = safeserve.load(sys.argv[1]); os.kill(os.getpid(), 9)" if version % 10 == 5 else ""
        assert (
            subprocess.run([sys.executable, "-c", program + killed, folder], env=env, stdout=subprocess.PIPE).stdout
            == b"native\n"
        )
        assert sum(path.stat().st_size for path in cached(cache)) <= 15e6
    assert len(weights_in(cache)) == 3
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_copy_of_a_predict_that_is_ended_goes_at_once_or_at_the_next_start(tiny, tmp_path, monkeypatch, number):
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "in.csv").write_text("text\n" + "where is my card\n" * 15_000)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    with subprocess.Popen([SAFESERVE, "predict", tiny, "in.csv", "-o", "out.csv"], cwd=tmp_path) as process:
        harness.wait_for(lambda: list(scratch.glob("*/model/model.safetensors")), 60, "the copy")
        process.send_signal(number)
    if number == signal.SIGKILL:
        with safeserve.load(tiny, compile="off"):
            assert len(list(scratch.glob("safeserve-model-*"))) == 1
    assert list(scratch.glob("safeserve-*")) == []


def test_what_a_killed_compiler_leaves_goes_too(tiny, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    compiler, ran = tmp_path / "g++", tmp_path / "ran"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -o "*) touch "$TMPDIR/cc.s" {ran}; kill -9 $$;; esac\nexec /usr/bin/g++ "$@"\n'
    )
    compiler.chmod(0o755)
    env = os.environ | {"TMPDIR": str(scratch), "CXX": str(compiler), "SAFESERVE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([SAFESERVE, "check", tiny, "--no-compare", "--compile=aot,eager"], env=env, timeout=600)
    assert (ran.exists(), list(scratch.rglob("cc.s"))) == (True, [])
