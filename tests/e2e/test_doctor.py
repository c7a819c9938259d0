"""`safeserve doctor` with real compilers, real triton and a driver library written in C."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

import drivers
import harness
from safeserve.diagnostics import rules, stack, tables

TESTED = tables.TORCH[stack.release(stack.installed_version("torch"))]


def doctor_in(env, *flags):
    done = subprocess.run(
        [harness.BIN / "safeserve", "doctor", *flags], env=os.environ | env, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    return done


def test_the_report_reads_the_driver_and_finds_tritons_own_ptxas(tmp_path):
    env = drivers.fake_driver(tmp_path, sm=89, version="470.57.02", cuda=11040) | {"TRITON_PTXAS_PATH": "/missing"}
    report = stack.Stack(**json.loads(doctor_in(env, "--no-run", "--json").stdout)["stack"])
    assert (report.gpu, report.sm, report.driver, report.driver_cuda) == ("Fake", 89, "470.57.02", "11.4")
    if report.triton:  # requirements.txt has it on x86-64 only
        assert (report.triton, report.ptxas_version) == (TESTED.triton, TESTED.ptxas)
        assert any("kernel image is invalid" in each.cause for each in rules.obstacles(report, "cuda"))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="requirements.txt has triton on x86-64 only")
def test_the_repair_makes_real_triton_build_kernels_that_the_driver_takes(tmp_path):
    repair = drivers.find_repair(sys.executable, drivers.fake_driver(tmp_path, sm=120, version="570.1", cuda=12080))
    assert drivers.build_cubin(sys.executable, 120, tmp_path / "before", {}) == (120, TESTED.blackwell_ptxas)
    sm, toolkit = drivers.build_cubin(sys.executable, 120, tmp_path / "after", repair)
    assert (sm, toolkit[:3]) == (120, "12.")


def test_doctor_reports_what_a_tiny_kernel_did_and_not_only_what_the_rules_expect(tmp_path):
    (tmp_path / "g++").write_text('#!/bin/sh\n[ "$1" = --version ] && echo g++ 12 && exit 0\necho broken >&2; exit 1\n')
    (tmp_path / "g++").chmod(0o755)
    env = {"CXX": str(tmp_path / "g++"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for flags, expected in ((["--no-run"], [True, True, True]), ([], [False, False, True])):
        found = json.loads(doctor_in(env, "--json", *flags).stdout)["modes"]
        assert [(each["works"], each["ran"]) for each in found] == [(works, not flags) for works in expected]


def test_doctor_works_when_torch_does_not_import(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    done = doctor_in({"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "libcudnn.so.9" in done.stdout) == (1, True)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="requirements.txt has triton on x86-64 only")
def test_doctor_names_a_triton_that_is_not_torchs_pin(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, "triton==3.1.0"], check=True
    )
    output = doctor_in({"PYTHONPATH": str(tmp_path)}, "--no-run").stdout
    assert "triton is 3.1.0" in output
    assert re.fullmatch(f"pip install 'triton[=~]={TESTED.triton}'", output.splitlines()[-1].strip())
