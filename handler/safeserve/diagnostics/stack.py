"""What is installed and what it would run on, read without importing torch or initialising CUDA."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from safeserve.diagnostics import driver, tables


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
    ptxas_variable: str = "TRITON_PTXAS_PATH"  # what would make triton take another
    other_ptxas: dict[str, str] = field(default_factory=dict)  # their versions, by path
    cc: str | None = None
    cxx: str | None = None
    python_headers: bool = True
    cache_dir: str = ""
    cache_problem: str | None = None


def release(version: str | None) -> tuple[int, ...]:
    """The major and minor of a version: (2, 13) for "2.13.0+cpu", and () for anything that is no version."""
    try:
        return Version(version or "").release[:2]
    except InvalidVersion:
        return ()


def cuda_of_tag(tag: str) -> str | None:
    """ "11.8" for an image's or a wheel's cu118."""
    return f"{found[1]}.{found[2]}" if (found := re.search(r"\bcu(\d\d)(\d)\b", tag)) else None


def ptxas_variable(triton: tuple[int, ...], blackwell: bool) -> str:
    if not blackwell:
        return "TRITON_PTXAS_PATH"
    return "TRITON_PTXAS_BLACKWELL_PATH" if triton >= (3, 6) else "TRITON_PTXAS-BLACKWELL_PATH"


def read(gpu: driver.Gpu | None, torch_archs: tuple[str, ...], cache_dir: Path, cache_problem: str | None) -> Stack:
    torch, triton = installed_version("torch"), installed_version("triton") or installed_version("pytorch-triton")
    variable, ptxas = find_ptxas(release(torch), release(triton), gpu.sm if gpu else None)
    others = {str(path): _ptxas_version(path) for path in (_other_ptxas() if gpu else []) if path != ptxas}
    return Stack(
        python=platform.python_version(),
        torch=torch,
        torch_cuda=_torch_cuda(),
        torch_archs=torch_archs,
        transformers=installed_version("transformers"),
        triton=triton,
        triton_pin=triton_pin(importlib.metadata.requires("torch") or [], torch) if torch else None,
        gpu=gpu.name if gpu else None,
        sm=gpu.sm if gpu else None,
        driver=driver.version(),
        driver_cuda=driver.cuda_version(),
        ptxas=str(ptxas) if ptxas else None,
        ptxas_version=_ptxas_version(ptxas) if ptxas else None,
        ptxas_variable=variable,
        other_ptxas={path: version for path, version in others.items() if version},
        cc=_compiler("CC", "gcc", "clang"),
        cxx=_compiler("CXX", "clang++" if platform.system() == "Darwin" else "g++"),
        python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        cache_dir=str(cache_dir),
        cache_problem=cache_problem,
    )


def triton_pin(torch_requires: list[str], torch: str) -> str | None:
    """The specifier that torch asks for, such as "==3.7.1". A CPU build asks for none, yet imports any."""
    for requirement in map(Requirement, torch_requires):
        if requirement.name in ("triton", "pytorch-triton") and requirement.specifier:
            return str(requirement.specifier)
    if not (row := tables.TORCH.get(release(torch))):
        return None
    return f"=={row.triton}" if torch.partition("+")[0] == row.version else f"=={row.triton.rpartition('.')[0]}.*"


def find_ptxas(torch: tuple[int, ...], triton: tuple[int, ...], sm: int | None) -> tuple[str, Path | None]:
    """The variable that triton reads, and the ptxas it would run. It ignores PATH, and an override that is missing."""
    home, torch_home = _package_folder("triton"), _package_folder("torch")
    if home is None:
        return ptxas_variable(triton, False), None
    bundled = home / ("third_party/cuda/bin" if triton < (3, 0) else "backends/nvidia/bin")
    blackwell = sm is not None and sm >= 100 and (bundled / "ptxas-blackwell").exists()
    adopted = None
    if torch_home and torch >= (2, 2) and not blackwell:
        adopted = torch_home / ("_inductor/bin/ptxas" if (2, 4) <= torch <= (2, 8) else "bin/ptxas")
    variable = ptxas_variable(triton, blackwell)
    candidates = [os.environ.get(variable) or adopted, bundled / ("ptxas-blackwell" if blackwell else "ptxas")]
    return variable, next((Path(path) for path in candidates if path and Path(path).is_file()), None)


def _other_ptxas() -> list[Path]:
    """In CUDA toolkits, and in the wheels of NVIDIA, triton and torch."""
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    found = [*(Path(home, "bin/ptxas") for home in homes if home), *sorted(Path("/usr/local").glob("cuda-*/bin/ptxas"))]
    found += map(Path, filter(None, [shutil.which("ptxas")]))
    for folder in map(Path, filter(None, sys.path)):
        for where in ("nvidia/*/bin", "triton/*/*/bin", "torch/bin"):
            found += sorted(folder.glob(f"{where}/ptxas*")) if folder.is_dir() else []
    return list({path.resolve(): path for path in reversed(found) if path.is_file()}.values())[::-1]


def _ptxas_version(path: Path) -> str | None:
    return _search(r"release (\d+\.\d+)", _banner(str(path)) or "")


def _search(pattern: str, text: str) -> str | None:
    return found[1] if (found := re.search(pattern, text)) else None


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _torch_cuda() -> str | None:
    home = _package_folder("torch")
    if home is None or not (home / "version.py").is_file():
        return None
    return _search(r"(?m)^cuda\b.*= ['\"]([\d.]+)", (home / "version.py").read_text())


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
