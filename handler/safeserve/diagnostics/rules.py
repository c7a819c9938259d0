"""What a stack report says will not work. A verified rule takes modes off the ladder; an inferred one only warns."""

from collections.abc import Iterator

from safeserve.core.modes import Need
from safeserve.core.protocol import Failure
from safeserve.diagnostics import catalogue
from safeserve.diagnostics.stack import Stack, release


def obstacles(stack: Stack, device: str) -> list[Failure]:
    """A finding whose `rules_out` is None is a warning."""
    found = list(_gpu_compiling(stack)) if device == "cuda" else []
    if device == "cpu":
        found.append(Failure("there is no GPU to capture graphs on", "Leave this mode out.", Need.GRAPH_CAPTURE))
    if not stack.cxx:
        found.append(Failure("no working C++ compiler was found", catalogue.INSTALL_CXX, Need.CXX))
    if not stack.python_headers:
        found.append(Failure("Python.h is missing", catalogue.INSTALL_HEADERS, Need.PYTHON_HEADERS))
    if release(stack.torch) < (2, 6):
        found.append(Failure(f"torch {stack.torch} has no usable AOTInductor", "Use torch 2.6 or later.", Need.AOT_API))
    if stack.cache_problem:
        cause = f"the cache folder {stack.cache_dir} is unusable ({stack.cache_problem}), so a temporary one is used"
        found.append(Failure(cause, catalogue.MOVE_CACHE))
    return found


def why_no_cuda(stack: Stack) -> Failure | None:
    """Why not even eager can run on this GPU."""
    if stack.torch_cuda is None:
        return Failure(f"torch {stack.torch} is a CPU build", "Install a CUDA build of torch.")
    if stack.driver_cuda and release(stack.torch_cuda)[0] > release(stack.driver_cuda)[0]:
        cause = f"torch is built for CUDA {stack.torch_cuda}, and the driver supports CUDA {stack.driver_cuda}"
        return Failure(cause, catalogue.NEWER_DRIVER)
    if stack.sm and stack.torch_archs and not any(_runs_on(arch, stack.sm) for arch in stack.torch_archs):
        cause = f"torch has kernels for {', '.join(stack.torch_archs)}, and none runs on sm_{stack.sm}"
        return Failure(cause, catalogue.OTHER_TORCH_BUILD)
    return None


def _runs_on(arch: str, sm: int) -> bool:
    kind, _, name = arch.partition("_")
    built = int(name.rstrip("af"))
    if name.endswith("a"):
        return built == sm
    # PTX runs on anything later; a cubin on later minors only, so sm_86 covers sm_89.
    return built <= sm and (kind == "compute" or built // 10 == sm // 10)


def _gpu_compiling(stack: Stack) -> Iterator[Failure]:
    torch, triton, sm = release(stack.torch), release(stack.triton), stack.sm
    install_pin = f"Run: pip install 'triton{stack.triton_pin}'" if stack.triton_pin else catalogue.INSTALL_TRITON
    if sm and sm < 70:
        yield Failure(f"inductor needs sm_70 or later, and this GPU is sm_{sm}", catalogue.NEWER_GPU, Need.TRITON)
    if not triton:
        yield Failure("triton is not installed", install_pin, Need.TRITON)
        return
    if ((2, 4) <= torch <= (2, 8) and not (3, 0) <= triton < (3, 5)) or (torch == (2, 6) and triton >= (3, 3)):
        yield Failure(f"torch {stack.torch} cannot use triton {stack.triton}", install_pin, Need.TRITON)
    elif stack.triton_pin and triton != release(stack.triton_pin):
        yield Failure(f"triton is {stack.triton}, and torch asks for triton{stack.triton_pin}", install_pin)
    if not stack.cc:
        yield Failure("triton needs a C compiler, and none was found", catalogue.INSTALL_CC, Need.TRITON)
    if sm and 70 <= sm < 80 and triton >= (3, 3):
        yield Failure(f"triton promises only sm_80 and later, and this GPU is sm_{sm}", "The probe will decide.")
    if cause := _ptxas_fault(stack):
        yield Failure(cause, catalogue.OTHER_PTXAS, Need.TRITON)


def _ptxas_fault(stack: Stack) -> str | None:
    ptxas, triton, sm = release(stack.ptxas_version), release(stack.triton), stack.sm or 80
    if not ptxas:
        return None
    name = f"triton's ptxas {stack.ptxas_version}"
    if stack.driver_cuda and ptxas[0] > release(stack.driver_cuda)[0]:
        return f'{name} is newer than the driver\'s CUDA {stack.driver_cuda}: "device kernel image is invalid"'
    needed = (12, 9) if sm in (103, 121) else (12, 8) if sm >= 100 else (12, 0) if sm == 90 and triton >= (3,) else ()
    if ptxas < needed or (ptxas >= (13,) and sm < 75):
        return f"{name} cannot build for sm_{sm}"
    if (ptxas >= (13,) and triton < (3, 5)) or (ptxas < (12,) and triton >= (3, 7)):
        return f"triton {stack.triton} cannot drive ptxas {stack.ptxas_version}"
    return None
