"""A broken folder is refused by name, before anything heavy is imported."""

import shutil

import pytest

from safeserve.cli.main import main


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"architectures": [', "config.json cannot be read as JSON"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"", "model.safetensors is truncated"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("config_setfit.json", b"{}", "model_head.pkl cannot be read"),
    ],
)
def test_check_names_the_file_and_exits_with_1(tiny, tmp_path, capfd, name, content, cause):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    assert main(["check", str(folder), "--json"]) == 1
    assert cause in capfd.readouterr().out
