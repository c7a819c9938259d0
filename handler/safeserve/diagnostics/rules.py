"""What a stack report says will not work. A verified rule takes modes off the ladder; an inferred one only warns."""

import dataclasses
import shlex
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from safeserve.core.errors import Failure
from safeserve.core.modes import Need
from safeserve.diagnostics import remedies, tables
from safeserve.diagnostics.stack import Stack, release


def obstacles(stack: Stack, device: str, repaired: bool = False) -> list[Failure]:
    """A finding whose `rules_out` is None is a warning. With `repaired`, `repair` is taken to be in force."""
    found = [*_triton_version(stack), *(_gpu_compiling(stack, repaired) if device == "cuda" else [])]
    if device == "cpu":  # Inductor imports a triton that it finds, even where it has no use for one.
        found = [dataclasses.replace(each, rules_out=None) for each in found]
        found.append(Failure("there is no GPU to capture graphs on", "Leave this mode out.", Need.GRAPH_CAPTURE))
    if not stack.cxx:
        found.append(Failure("no working C++ compiler was found", remedies.INSTALL_CXX, Need.CXX, paste=_apt("g++")))
    if not stack.python_headers:
        found.append(
            Failure("Python.h is missing", remedies.INSTALL_HEADERS, Need.PYTHON_HEADERS, paste=_apt("python3-dev"))
        )
    if release(stack.torch) < (2, 6):
        found.append(Failure(f"torch {stack.torch} has no usable AOTInductor", "Use torch 2.6 or later.", Need.AOT_API))
    if stack.cache_problem:
        cause = f"the cache folder {stack.cache_dir} is unusable ({stack.cache_problem}), so a temporary one is used"
        found.append(Failure(cause, remedies.MOVE_CACHE))
    return found


def repair(stack: Stack) -> dict[str, str]:
    """If triton's ptxas cannot work, the variable that names one on this machine that may. Only a probe can tell."""
    suited = (path for path, version in stack.other_ptxas.items() if not _ptxas_fault(stack, version))
    path = next(suited, None) if _ptxas_fault(stack, stack.ptxas_version) else None
    return {stack.ptxas_variable: path} if path else {}


def as_text(variables: dict[str, str]) -> str | None:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items()) or None


def _apt(package: str) -> tuple[str, ...]:
    return (f"apt-get install -y {package}",)


def _newer_driver(cuda: str | None) -> tuple[str, ...]:
    ami = tables.ami_for(release(cuda)[:1])
    return (f'# or, on SageMaker, in the production variant: "InferenceAmiVersion": "{ami}"',) if ami else ()


def why_no_cuda(stack: Stack) -> Failure | None:
    """Why not even eager can run on this GPU."""
    if stack.torch_cuda is None:
        return Failure(f"torch {stack.torch} is a CPU build", "Install a CUDA build of torch.")
    if stack.driver_cuda and release(stack.torch_cuda)[0] > release(stack.driver_cuda)[0]:
        cause = f"torch is built for CUDA {stack.torch_cuda}, and the driver supports CUDA {stack.driver_cuda}"
        return Failure(cause, remedies.NEWER_DRIVER, paste=_newer_driver(stack.torch_cuda))
    if stack.sm and stack.torch_archs and not any(_runs_on(arch, stack.sm) for arch in stack.torch_archs):
        cause = f"torch has kernels for {', '.join(stack.torch_archs)}, and none runs on sm_{stack.sm}"
        return Failure(cause, remedies.OTHER_TORCH_BUILD)
    return None


def _runs_on(arch: str, sm: int) -> bool:
    kind, _, name = arch.partition("_")
    built = int(name.rstrip("af"))
    if name.endswith("a"):
        return built == sm
    # PTX runs on anything later; a cubin on later minors only, so sm_86 covers sm_89.
    return built <= sm and (kind == "compute" or built // 10 == sm // 10)


def _install_triton(stack: Stack, cause: str, need: Need | None) -> Failure:
    if not stack.triton_pin:
        return Failure(cause, "Install the triton version that this torch pins.", need)
    line = f"pip install 'triton{stack.triton_pin}'"
    return Failure(cause, f"Run: {line}", need, paste=(line,))


def _triton_version(stack: Stack) -> Iterator[Failure]:
    torch, triton, pin = release(stack.torch), release(stack.triton), stack.triton_pin
    if not stack.triton:
        return
    if ((2, 4) <= torch <= (2, 8) and not (3, 0) <= triton < (3, 5)) or (torch == (2, 6) and triton >= (3, 3)):
        yield _install_triton(stack, f"torch {stack.torch} cannot use triton {stack.triton}", Need.TRITON)
    elif pin and not SpecifierSet(pin).contains(stack.triton, prereleases=True):
        yield _install_triton(stack, f"triton is {stack.triton}, and torch {stack.torch} pins triton{pin}", None)


def _gpu_compiling(stack: Stack, repaired: bool) -> Iterator[Failure]:
    triton, sm = release(stack.triton), stack.sm
    if sm and sm < 70:
        yield Failure(f"inductor needs sm_70 or later, and this GPU is sm_{sm}", remedies.NEWER_GPU, Need.TRITON)
    if not triton:
        yield _install_triton(stack, "triton is not installed", Need.TRITON)
        return
    if not stack.cc:
        yield Failure(
            "triton needs a C compiler, and none was found", remedies.INSTALL_CC, Need.TRITON, paste=_apt("gcc")
        )
    if sm and 70 <= sm < 80 and triton >= (3, 3):
        yield Failure(f"triton promises only sm_80 and later, and this GPU is sm_{sm}", "The probe will decide.")
    if cause := _ptxas_fault(stack, stack.ptxas_version):
        variable = as_text(repair(stack))
        if repaired:
            yield Failure(cause, f"So {variable} is tried, under the probe.")
            return
        if variable:
            lines = [f"export {variable}"]
        elif not _ptxas_fault(stack, "11.8"):
            lines = ["pip install nvidia-cuda-nvcc-cu11==11.8.89  # safeserve finds the ptxas in it"]
        else:
            lines = []
        lines += _newer_driver(stack.ptxas_version) if "is newer than" in cause else []
        yield Failure(cause, remedies.OTHER_PTXAS, Need.TRITON, paste=tuple(lines))


def _ptxas_fault(stack: Stack, version: str | None) -> str | None:
    ptxas, triton, sm = release(version), release(stack.triton), stack.sm or 80
    if not ptxas:
        return None
    name = f"triton's ptxas {version}"
    if stack.driver_cuda and ptxas[0] > release(stack.driver_cuda)[0]:
        return f'{name} is newer than the driver\'s CUDA {stack.driver_cuda}: "device kernel image is invalid"'
    needed = (12, 9) if sm in (103, 121) else (12, 8) if sm >= 100 else (12, 0) if sm == 90 and triton >= (3,) else ()
    if ptxas < needed or (ptxas >= (13,) and sm < 75):
        return f"{name} cannot build for sm_{sm}"
    if (ptxas >= (13,) and triton < (3, 5)) or (ptxas < (12,) and triton >= (3, 7)):
        return f"triton {stack.triton} cannot drive ptxas {version}"
    return None
