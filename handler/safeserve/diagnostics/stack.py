"""What is installed and what it would run on, read without importing torch or initialising CUDA."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from safeserve.diagnostics import driver


@dataclass(frozen=True)
class Stack:
    python: str = ""
    torch: str | None = None
    torch_cuda: str | None = None
    torch_archs: tuple[str, ...] = ()
    transformers: str | None = None
    triton: str | None = None
    triton_pin: str | None = None
    gpu: str | None = None
    sm: int | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    ptxas: str | None = None
    ptxas_version: str | None = None
    cc: str | None = None
    cxx: str | None = None
    python_headers: bool = True
    cache_dir: str = ""
    cache_problem: str | None = None


def release(version: str | None) -> tuple[int, ...]:
    """The major and minor of a version: (2, 13) for "2.13.0+cpu", and () for none."""
    return tuple(int(part) for part in re.findall(r"\d+", version or "")[:2])


def read(gpu: driver.Gpu | None, torch_archs: tuple[str, ...], cache_dir: Path, cache_problem: str | None) -> Stack:
    torch, triton = _version("torch"), _version("triton") or _version("pytorch-triton")
    ptxas = find_ptxas(release(torch), release(triton), gpu.sm if gpu else None)
    return Stack(
        python=platform.python_version(),
        torch=torch,
        torch_cuda=_torch_cuda(),
        torch_archs=torch_archs,
        transformers=_version("transformers"),
        triton=triton,
        triton_pin=triton_pin(importlib.metadata.requires("torch") or []) if torch else None,
        gpu=gpu.name if gpu else None,
        sm=gpu.sm if gpu else None,
        driver=driver.version(),
        driver_cuda=driver.cuda_version(),
        ptxas=str(ptxas) if ptxas else None,
        ptxas_version=_search(r"release (\d+\.\d+)", _banner(str(ptxas)) or "") if ptxas else None,
        cc=_compiler("CC", "gcc", "clang"),
        cxx=_compiler("CXX", "clang++" if platform.system() == "Darwin" else "g++"),
        python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        cache_dir=str(cache_dir),
        cache_problem=cache_problem,
    )


def triton_pin(torch_requires: list[str]) -> str | None:
    """The specifier that torch asks for, such as "==3.7.1". A CPU build asks for none."""
    return _search(r"(?m)^(?:pytorch-)?triton\s*\(?([=~]=[\w.+]+)", "\n".join(torch_requires))


def find_ptxas(torch: tuple[int, ...], triton: tuple[int, ...], sm: int | None) -> Path | None:
    """The ptxas that triton would run under inductor. It never searches PATH, and skips an override that is missing."""
    home, torch_home = _package_folder("triton"), _package_folder("torch")
    if home is None:
        return None
    bundled = home / ("third_party/cuda/bin" if triton < (3, 0) else "backends/nvidia/bin")
    if sm is not None and sm >= 100 and (bundled / "ptxas-blackwell").exists():
        variable = "TRITON_PTXAS_BLACKWELL_PATH" if triton >= (3, 6) else "TRITON_PTXAS-BLACKWELL_PATH"
        candidates = [os.environ.get(variable), bundled / "ptxas-blackwell"]
    else:
        adopted = None
        if torch_home and torch >= (2, 2):
            adopted = torch_home / ("_inductor/bin/ptxas" if (2, 4) <= torch <= (2, 8) else "bin/ptxas")
        candidates = [os.environ.get("TRITON_PTXAS_PATH") or adopted, bundled / "ptxas"]
    return next((Path(path) for path in candidates if path and Path(path).is_file()), None)


def _search(pattern: str, text: str) -> str | None:
    return found[1] if (found := re.search(pattern, text)) else None


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _torch_cuda() -> str | None:
    home = _package_folder("torch")
    return _search(r"(?m)^cuda\b.*= ['\"]([\d.]+)", (home / "version.py").read_text()) if home else None


def _banner(program: str) -> str | None:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


def _compiler(variable: str, *names: str) -> str | None:
    for name in [os.environ[variable]] if os.environ.get(variable) else names:
        if (path := shutil.which(name)) and (banner := _banner(path)):
            return banner.splitlines()[0]
    return None
