"""What an error message or an exit code means, and what to do about it."""

import re
import signal
from typing import NamedTuple

from safeserve.core.modes import Need
from safeserve.core.protocol import Failure

INSTALL_CXX = "Install g++ (apt-get install g++), or point CXX at one."
INSTALL_CC = "Install gcc (apt-get install gcc), or point CC at one."
INSTALL_HEADERS = "Install Python's headers (apt-get install python3-dev)."
INSTALL_TRITON = "Install the triton version that this torch pins."
MOVE_CACHE = "Set cache_dir to a private, writable folder with free space, on a mount that allows execution."
NEWER_DRIVER = "Use a newer driver (on SageMaker, a newer InferenceAmiVersion), or a torch built for an older CUDA."
NEWER_GPU = "Use a newer GPU."
OTHER_TORCH_BUILD = "Install a torch build that covers this GPU."
OTHER_PTXAS = (
    "Point TRITON_PTXAS_PATH at a ptxas that suits both this GPU and the driver's CUDA major, "
    "or use a newer driver (on SageMaker, a newer InferenceAmiVersion)."
)
MORE_MEMORY = "Lower batch_tokens or precision, or use a machine with more memory."
_IF_NOBODY_KILLED_IT = "If nobody killed it, memory ran out. " + MORE_MEMORY
HUNG = "If it was only slow, raise hang_timeout."
LEAVE_OUT = "Leave this mode out of the compile setting, or try another torch version."


class _Entry(NamedTuple):
    pattern: str
    remedy: str
    rules_out: Need | None = None
    lasting: bool = False  # only where everything that the failure depends on is in the cache key
    storage: bool = False
    outside: bool = False


_OUT_OF_MEMORY = r"out of memory|can't allocate memory|Cannot allocate memory|MemoryError|bad_alloc|_ALLOC_FAILED"

# The first match wins, so causes come before the errors that follow from them.
_ENTRIES = (
    _Entry(r"No space left|Read-only file system|quota exceeded|failed to map segment", MOVE_CACHE, storage=True),
    _Entry(_OUT_OF_MEMORY, MORE_MEMORY),
    _Entry(r"(Killed|Terminated) signal terminated program", _IF_NOBODY_KILLED_IT, outside=True),
    _Entry(r"device kernel image is invalid", OTHER_PTXAS, Need.TRITON, lasting=True),
    _Entry(r"no kernel image is available", OTHER_TORCH_BUILD, lasting=True),
    _Entry(r"unsupported toolchain|driver on your system is too old|driver version is insufficient", NEWER_DRIVER),
    _Entry(r"cuda driver combination|forward compatibility was attempted", "Take cuda-compat off LD_LIBRARY_PATH."),
    _Entry(r"Unsupported \.version|not defined for option 'gpu-name'", OTHER_PTXAS, Need.TRITON, lasting=True),
    _Entry(r"name '(triton_key|AttrsDescriptor)'|working triton installation", INSTALL_TRITON, Need.TRITON, True),
    _Entry(r"too old to be supported by the triton", NEWER_GPU, Need.TRITON, lasting=True),
    _Entry(r"libcuda\.so cannot found|cannot find -lcuda", "Link libcuda.so to libcuda.so.1.", Need.TRITON),
    _Entry(r"Failed to find C compiler", INSTALL_CC, Need.TRITON),
    _Entry(r"Python\.h: No such file", INSTALL_HEADERS, Need.PYTHON_HEADERS),
    _Entry(r"No working C\+\+ compiler", INSTALL_CXX, Need.CXX),
    _Entry(r"out of resource: shared memory", "Use the default mode on this GPU.", lasting=True),
    _Entry(r"when stream is capturing|error during capture", LEAVE_OUT, Need.GRAPH_CAPTURE, lasting=True),
    _Entry(r"overwritten by a subsequent run", LEAVE_OUT, lasting=True),
    _Entry(r"Cannot re-initialize CUDA in forked", "Set preload to false."),
    _Entry(r"srcIndex < srcSelectDimSize|device-side assert", "Check that the tokenizer belongs to this model."),
    _Entry(r"uncorrectable ECC", "Replace the machine: its GPU is faulty."),
    _Entry(r"illegal memory access|misaligned address|launch failure", "Find the kernel with CUDA_LAUNCH_BLOCKING=1."),
    _Entry(r"Invalid backend|cannot import the backend", "Check the spelling in the compile setting."),
    _Entry(r"Constraints violated|data-dependent|^Unsupported:", LEAVE_OUT, lasting=True),
)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def is_out_of_memory(error: BaseException) -> bool:
    return re.search(_OUT_OF_MEMORY, describe(error)) is not None


def diagnose(text: str, remedy: str | None = None) -> Failure:
    """The line of an error that matters, with the catalogue's remedy, or else the one given."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["unknown error"]
    for entry in _ENTRIES:
        for line in lines:
            if re.search(entry.pattern, line):
                traits = {"storage": entry.storage, "outside": entry.outside}
                return Failure(line[:300], entry.remedy, entry.rules_out, entry.lasting, **traits)
    # torch's wrappers end their first line with a colon, and give the real error on the next.
    return Failure(" ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300], remedy)


def diagnose_exit(code: int | None) -> Failure:
    """For a process that ended without a word. A negative code is a signal; None is unknown."""
    if code is None:
        return Failure("the process ended", "See the log above.", outside=True)
    if code >= 0:
        return Failure(f"the process ended with exit code {code}", "See the log above.")
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    if -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return Failure(f"the process was killed ({name})", _IF_NOBODY_KILLED_IT, outside=True)
    cause = f"the process crashed with {name} ({signal.strsignal(-code)})"
    return Failure(cause, LEAVE_OUT, lasting=-code != signal.SIGBUS)  # SIGBUS: a mapped file was cut short
