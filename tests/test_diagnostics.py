"""The stack report, and what its rules take off the ladder."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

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

DRIVER = """
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { strcpy(name, handle == 1 ? "T4" : "L4"); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
  *major = handle == 1 ? 7 : 8; *minor = handle == 1 ? 5 : 9; return 0;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "470.57.02"); return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
"""
REPORT = """
import dataclasses, json, pathlib
from safeserve.diagnostics import driver, stack
print(json.dumps(dataclasses.asdict(stack.read(driver.gpus()[0], (), pathlib.Path("cache"), None))))
"""


def test_the_report_reads_the_driver_and_finds_tritons_own_ptxas(tmp_path):
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name], input=DRIVER.encode(), check=True
        )
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "1", "TRITON_PTXAS_PATH": "/missing"}
    report = stack.Stack(**json.loads(subprocess.check_output([sys.executable, "-c", REPORT], env=env)))
    assert (report.gpu, report.sm, report.driver, report.driver_cuda) == ("L4", 89, "470.57.02", "11.4")
    if report.triton:  # requirements.txt has it on x86-64 only
        assert (report.triton, report.ptxas_version) == ("3.7.1", "12.8")
        assert any("kernel image is invalid" in each.cause for each in rules.obstacles(report, "cuda"))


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
    assert stack.triton_pin(["filelock", requirement]) == pin


def test_the_cause_is_found_below_torchs_wrapper():
    text = "BackendCompilerFailed: backend raised:\nRuntimeError: Triton Error [CUDA]: device kernel image is invalid"
    failure = catalogue.diagnose(text)
    assert (failure.cause, failure.rules_out) == (text.splitlines()[1], Need.TRITON)
    assert "TRITON_PTXAS_PATH" in failure.remedy
