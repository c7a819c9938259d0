"""The stack report, and what its rules take off the ladder."""

import dataclasses
import json
import subprocess
import sys

import pytest

from paths import ROOT
from safeserve.cli.main import main
from safeserve.core.modes import Need
from safeserve.diagnostics import catalogue, rules, stack

# SageMaker's Hugging Face 2.1.0 image on a T4.
IMAGE = stack.Stack(
    torch="2.1.0+cu118",
    torch_cuda="11.8",
    torch_archs=("sm_75", "sm_86"),
    triton="2.1.0",
    triton_pin="==2.1.0",
    sm=75,
    driver_cuda="12.2",
    ptxas_version="12.1",
    cc="gcc",
    cxx="g++",
)


def doctor(capsys, *flags):
    code = main(["doctor", "--json", *flags])
    return code, json.loads(capsys.readouterr().out)


def test_a_repair_keeps_the_triton_modes_on_the_ladder():
    broken = dataclasses.replace(IMAGE, driver_cuda="11.4", other_ptxas={"/new": "12.4", "/old": "11.8"})
    assert (rules.repair(broken), rules.repair(IMAGE)) == ({"TRITON_PTXAS_PATH": "/old"}, {})
    [note] = [each for each in rules.obstacles(broken, "cuda", repaired=True) if each.rules_out is not Need.AOT_API]
    assert (note.rules_out, "TRITON_PTXAS_PATH=/old is tried" in note.remedy) == (None, True)


def test_doctor_predicts_the_invalid_image_on_g4dn_and_not_on_g6(capsys):
    image = "--image=huggingface-pytorch-inference:2.1.0-transformers4.37.0-gpu-py310-cu118-ubuntu20.04"
    code, found = doctor(capsys, image, "--instance-type=ml.g4dn.xlarge")
    assert (code, [each["works"] for each in found["modes"]]) == (0, [False, True, False, True])
    assert "device kernel image is invalid" in found["modes"][0]["cause"]
    assert found["paste"][0] == "export TRITON_PTXAS_PATH=/usr/local/cuda-11.8/bin/ptxas"
    for cure in (
        ["--instance-type=ml.g6.xlarge"],
        ["--instance-type=ml.g4dn.xlarge", "--ami", found["paste"][1].split('"')[-2]],
    ):
        cured = doctor(capsys, image, *cure)[1]
        assert all(each["works"] for each in cured["modes"])
        assert "invalid" not in json.dumps(cured)


@pytest.mark.parametrize(
    ("described", "best"),
    [
        ("--torch 2.0.1 --driver 470 --sm 75", "cuda-graphs"),
        ("--torch 2.1.0 --driver 470 --sm 75", None),
        ("--torch 2.1.0 --driver 525 --sm 8.9", "reduce-overhead"),
        ("--torch 2.1.0+cu118 --driver 535 --sm 37", "cuda-graphs"),
        ("--torch 2.6.0 --driver 535.183.01 --sm sm_90", "reduce-overhead"),
        ("--torch 2.6.0 --driver 535 --sm 86 --triton 3.3.1", "cuda-graphs"),
        ("--torch 2.6.0 --driver 570 --sm 120", None),
        ("--torch 2.7.1+cu128 --driver 570 --sm 120", "reduce-overhead"),
        ("--torch 2.8.0 --driver 535 --sm 86 --triton 3.5.1", "cuda-graphs"),
        ("--torch 2.8.0 --driver 535 --sm 70", "reduce-overhead"),
        ("--torch 2.11.0+cu128 --driver 570 --sm 70", None),
        ("--torch 2.13.0 --driver 550 --sm 90", None),
        ("--torch 2.13.0+cu126 --driver 535 --sm 75", "reduce-overhead"),
        ("--torch 2.13.0 --driver 580 --sm 100", "reduce-overhead"),
        ("--torch 2.13.0+cpu --driver 580 --sm 86", None),
    ],
)
def test_the_matrix(capsys, described, best):
    code, found = doctor(capsys, *described.split())
    assert (next((each["mode"] for each in found["modes"] if each["works"]), None), code) == (best, int(best is None))


def test_a_stack_that_is_half_described_is_not_guessed_at(capsys):
    assert main(["doctor", "--sm=89", "--torch=2.6.0"]) == 1
    assert "Give --driver or --ami" in capsys.readouterr().err


def test_the_compatibility_page_is_what_the_rules_give():
    assert subprocess.run([sys.executable, ROOT / "scripts/compatibility.py", "--check"]).returncode == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"driver_cuda": "11.4"}, "device kernel image is invalid"),
        ({"driver_cuda": "11.4", "ptxas_version": "11.8"}, None),
        ({"driver_cuda": "12.0", "ptxas_version": "12.8"}, None),
        ({"sm": 60}, "needs sm_70"),
        ({"sm": 120}, "cannot build for sm_120"),
        ({"triton": None}, "triton is not installed"),
        ({"torch": "2.6.0", "triton": "3.3.1"}, "cannot use triton 3.3.1"),
        ({"torch": "2.13.0", "triton": "3.6.0", "triton_pin": "==3.7.1"}, None),
        ({"cc": None}, "needs a C compiler"),
    ],
)
def test_only_a_verified_rule_rules_triton_out(changes, cause):
    found = rules.obstacles(dataclasses.replace(IMAGE, **changes), "cuda")
    assert [cause in each.cause for each in found if each.rules_out is Need.TRITON] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sm": 89}, "None"),
        ({"sm": 90}, "none runs on sm_90"),
        ({"sm": 90, "torch_archs": ("compute_86",)}, "None"),
        ({"torch_cuda": "13.0"}, "built for CUDA 13.0, and the driver supports CUDA 12.2"),
        ({"torch_cuda": None}, "is a CPU build"),
    ],
)
def test_why_not_even_eager_runs(changes, cause):
    assert cause in str(rules.why_no_cuda(dataclasses.replace(IMAGE, **changes)))


@pytest.mark.parametrize(
    ("requirement", "pin"),
    [
        ('triton (==2.1.0) ; platform_system == "Linux"', "==2.1.0"),
        ('triton~=3.8.0; platform_system == "Linux"', "~=3.8.0"),
        ("sympy>=1.13", None),
    ],
)
def test_torchs_pin_is_read(requirement, pin):
    assert stack.triton_pin(["filelock", requirement], "1.0") == pin


def test_the_cause_is_found_below_torchs_wrapper():
    text = "BackendCompilerFailed: backend raised:\nRuntimeError: Triton Error [CUDA]: device kernel image is invalid"
    failure = catalogue.diagnose(text)
    assert (failure.cause, failure.rules_out) == (text.splitlines()[1], Need.TRITON)
    assert "TRITON_PTXAS_PATH" in failure.remedy
