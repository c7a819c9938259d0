"""The GPU's cases and scripts/test-gpu on the fake GPU, and the checks that need no GPU on each stack."""

import itertools
import json
import os
import subprocess
import sys
import time
import types

import pytest

import cases
import drivers
import race
import steps
from paths import FAULTS, ROOT
from safeserve.engine import device
from small_models import save_setfit

sys.path.append(str(FAULTS))
import fake_gpu

OLD, HF = (ROOT / f".venv-{name}/bin/python" for name in ("old", "hf"))
_QUICK = ("bert-usual-ladder", "llama-usual-ladder", "a-kernel-does-not-load", "faults-under-graphs")


@pytest.fixture
def fake(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "torch", device.torch)  # so that it is put back
    fake_gpu.install(device)
    monkeypatch.setenv("FAULTS_DIR", str(tmp_path))
    monkeypatch.setenv("FAKE_SM", "86")


def script(home, *names, python=sys.executable, **env):
    env = os.environ | {"PYTHON": str(python)} | env
    return subprocess.run([ROOT / "scripts/test-gpu", *names], cwd=home, env=env, capture_output=True, text=True)


def script_on_fake(home, *names, **env):
    done = script(home, *names, PYTHONPATH=str(FAULTS), FAULTS_DIR=str(home), **env)
    return done.returncode, json.loads((home / "gpu-report.json").read_text())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK)) for name in cases.WITHOUT_TRITON]
)
def test_each_case_that_needs_no_triton(fake, tmp_path, name):
    assert cases.WITHOUT_TRITON[name](tmp_path)["device"] == "cuda"


def test_the_script_fails_without_a_gpu(tmp_path):
    done = script(tmp_path)
    assert (done.returncode, "These tests need a GPU" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_the_script_fails_when_the_named_mode_did_not_serve_and_reports_why(tmp_path):
    code, report = script_on_fake(tmp_path, "bert-default", CC="/nonexistent")
    result = report["results"]["bert-default"]
    assert (code, result["passed"], "'outcome': 'skipped'" in result["log"]) == (1, False, True)


def test_the_benchmark_compares_answers_and_gives_its_figures(fake, tmp_path, monkeypatch):
    monkeypatch.setenv("ANY_SPEED", "1")
    ticks = itertools.accumulate(itertools.cycle([0, 3, 1]))  # The peer's turn takes 3 s, and ours 1 s.
    monkeypatch.setattr(race, "time", types.SimpleNamespace(monotonic=time.monotonic, perf_counter=ticks.__next__))
    status = race.run(tmp_path, width=32, layers=1, seconds=0.3, batch_tokens=128)
    assert (status["mode"], status["figures"]["against"]) == ("native", "sentence-transformers in float16")
    assert status["figures"]["one text"] == {"times_as_fast": 3, "milliseconds": 1000}


def test_the_generators_steps_are_timed_against_the_ways_that_they_replace(fake, tmp_path):
    status = steps.run(tmp_path, width=128, layers=1, longest=64, rounds=1)
    assert (status["attention"], len(status["figures"])) == ("flash", 4)
    assert all(figure["milliseconds"] > 0 for figure in status["figures"].values())


@pytest.mark.old_stack
def test_the_old_image_on_a_t4_with_driver_470_serves_mpnet_from_graphs_in_float16(tmp_path):
    driver = drivers.fake_driver(tmp_path, sm=75, version="470.57.02", cuda=11040)
    driver["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"  # This torch has CUDA, and would take that driver for a real one.
    code, report = script_on_fake(tmp_path, "mpnet-usual-ladder", python=OLD, **driver)
    assert code == 0, report
    assert (report["stack"]["torch"][:5], report["stack"]["sm"], report["stack"]["driver"][:3]) == ("2.1.0", 75, "470")
    served = [(each["mode"], each["precision"]) for each in report["results"].values()]
    assert served == [("native", "float16")]


@pytest.mark.parametrize(
    "python",
    [sys.executable, *(pytest.param(each, marks=pytest.mark.old_stack) for each in (OLD, HF))],
    ids=["new", "old", "hf"],
)
def test_no_network_copies_or_waits_and_float16_is_chosen_on_any_clock(python):
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'handler'}:{FAULTS}"}
    found = json.loads(subprocess.check_output([python, ROOT / "tests/gpu/spies.py"], env=env).splitlines()[-1])
    assert found["precision"] == ["float16", 1]  # and the weights were read once
    assert found["kernels"] == {"sm_61": None, "sm_75": "efficient", "sm_86": "flash"}
    assert len(found["networks"]) >= 9
    assert {name: faults for name, faults in found["networks"].items() if faults} == {}


def test_in_exclusive_process_mode_one_engine_runs_at_a_time(fake, tmp_path, monkeypatch):
    save_setfit(tmp_path)
    for name, value in (drivers.fake_driver(tmp_path, sm=86, version="580.1", cuda=13000) | {"EXCLUSIVE": "1"}).items():
        monkeypatch.setenv(name, value)
    with cases.serving(tmp_path, ["native"]) as supervisor:
        assert (supervisor.startup_report.room_for_two, supervisor.status()["mode"]) == (False, "native")


@pytest.mark.slow
def test_an_int8_that_kills_the_engine_is_left_out(fake, tmp_path):
    expected = save_setfit(tmp_path)
    (tmp_path / "no-int8").touch()
    with cases.serving(tmp_path, [], precision="int8") as supervisor:
        cases.assert_classifies(supervisor, expected)
        status = supervisor.status()
    assert (status["precision"], "SIGABRT" in status["warnings"][0]) == ("float16", True), status
