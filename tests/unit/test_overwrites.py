"""Which changes to a store's folder make a whole version."""

import itertools
import json
import os
import pickle
import struct

import pytest

from safeserve.hosts.builtin.overwrites import Watched
from safeserve.hosts.builtin.version import Origin, take_stamp

_HEADER = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
WEIGHTS = struct.pack("<Q", len(_HEADER)) + _HEADER + b"0"
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS, "model_head.pkl": pickle.dumps([1]), "code/hooks.py": b""}


@pytest.fixture
def write(tmp_path):
    """Writes files, and returns what the store then has against the folder."""
    watched, clock = Watched(str(tmp_path)), itertools.count()

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
            os.utime(tmp_path / name, (next(clock),) * 2)
        watched.take_up(Origin(str(tmp_path), take_stamp(tmp_path)))
        return watched.origin.fault

    return write


@pytest.mark.parametrize("order", list(itertools.permutations(FILES)))
def test_a_copy_over_a_model_counts_only_once_it_is_whole(write, order):
    assert write(FILES) is None
    assert [write({name: FILES[name]}) is None for name in order] == [False, False, False, True]


def test_a_first_copy_may_pause_anywhere(write):
    for name, content in FILES.items():
        if content:
            assert write({name: content[:-1]}) is None
        assert write({name: content}) is None


def test_what_is_no_part_of_a_version_may_change_alone(write):
    for _ in range(2):
        assert write(FILES | {"calibration.json": b"{}", "README.md": b""}) is None
        assert write({"calibration.json": b"{ }", "README.md": b"news"}) is None


def remove_all(folder):
    for name in FILES:
        (folder / name).unlink()


@pytest.mark.parametrize("order", list(itertools.permutations(["config.json", "model_head.pkl", "code/hooks.py"])))
def test_a_copy_into_an_emptied_folder_counts_only_once_it_is_whole(write, tmp_path, order):
    write(FILES)
    remove_all(tmp_path)
    faults = [write({name: FILES[name]}) for name in ("model.safetensors", *order)]
    assert [fault is None for fault in faults] == [False, False, False, True]


def test_touching_says_that_a_file_is_meant_to_be_gone(write, tmp_path):
    write(FILES)
    remove_all(tmp_path)
    body = {name: content for name, content in FILES.items() if name != "model_head.pkl"}
    assert "has no model_head.pkl" in write(body)
    assert "has no model_head.pkl" in write({"config.json": b"{ }"})
    assert write(body) is None


def test_a_checkpoint_counts_where_it_is_the_model(write):
    assert write({f"checkpoint-9/{name}": FILES[name] for name in ("config.json", "model.safetensors")}) is None
    assert "two versions" in write({"checkpoint-9/model.safetensors": WEIGHTS})
