"""The built-in server's models on two fake GPUs."""

import shutil

import pytest

import builtin
import drivers
from builtin import call
from paths import FAULTS

ASK = {"inputs": "where is my card"}
FLAGS = ("--compile=off", "--precision=float32", "--workers=1")


@pytest.fixture
def env(tiny, tmp_path):
    for name in "abc":
        shutil.copytree(tiny, tmp_path / "models" / name)
    driver = drivers.fake_driver(tmp_path, sm=86, version="580.1", cuda=13000)
    return driver | {"CUDA_VISIBLE_DEVICES": "0,1", "PYTHONPATH": str(FAULTS), "FAULTS_DIR": str(tmp_path)}


def test_a_model_takes_the_emptiest_gpu_and_evicts_only_there(env, tmp_path):
    def gpus_after(name, *free):
        for gpu, gigabytes in enumerate(free):
            (tmp_path / f"free-{gpu}").write_text(str(int(gigabytes * 1e9)))
        assert call(server, f"/predictions/{name}", ASK).status == 200
        return [builtin.status(server, each)["gpu"] for each in "abc"]

    with builtin.serve(tmp_path, "--model-store", tmp_path / "models", *FLAGS, env=env) as server:
        assert gpus_after("a", 16, 16) == [0, None, None]
        assert builtin.status(server, "a")["gpu_memory"] > 2**20
        assert gpus_after("b", 8, 16) == [0, 1, None]
        assert gpus_after("c", 0.1, 0.5) == [0, None, 1]
        (tmp_path / "crowded").write_text("0")  # The driver's figures promise room, and the start finds none.
        (tmp_path / "free-0").write_text(str(10**10))
        refusal = call(server, "/predictions/b", ASK)
        assert (refusal.status, "GPU 0 has no memory for b" in refusal.message) == (507, True)
        assert [builtin.status(server, each)["state"] for each in "ac"] == ["unloaded", "serving"]


def test_sagemaker_gets_a_507_for_a_full_gpu_and_can_load_after_it_has_unloaded(env, tmp_path):
    def load(name):
        return call(server, "/models", {"model_name": name, "url": str(tmp_path / "models" / name)}).status

    (tmp_path / "crowded").write_text("1")
    env |= {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BASE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "1"}
    with builtin.serve(tmp_path, *FLAGS, env=env) as server:
        assert [load("a"), load("b")] == [200, 507]
        assert (call(server, "/models/a", method="DELETE").status, load("b")) == (200, 200)
