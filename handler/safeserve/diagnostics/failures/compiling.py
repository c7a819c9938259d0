"""Failures of torch.compile, Triton and the compilers below them."""

from safeserve.core.modes import Need
from safeserve.diagnostics import remedies
from safeserve.diagnostics.entry import LIKELY, Entry, Rank

_FULL = ("No space left on device", "Read-only file system", "quota exceeded")


def _unwritable(*folders: str) -> tuple[str, ...]:
    """Python names the file after the error, and Java before it."""
    pairs = [(error, folder) for error in _FULL for folder in folders]
    return tuple(sign for error, folder in pairs for sign in (f"{error}*{folder}", f"{folder}*{error}"))


ENTRIES = (
    Entry(
        "model-folder-unusable",
        _unwritable("/.sagemaker/", "/opt/ml/model"),
        "The folder where SageMaker's toolkit keeps the model is full or read-only.",
        "Give the instance a larger volume (VolumeSizeInGB), or make model.tar.gz smaller by leaving out checkpoints "
        "and second copies of the weights. /opt/ml/model is always read-only, so write to /tmp.",
        storage=True,
    ),
    Entry(
        "download-folder-unusable",
        _unwritable(".cache/huggingface", "huggingface/hub", ".cache/torch/sentence_transformers"),
        "The folder that models are downloaded to is full or read-only.",
        "Set HF_HOME to a writable folder with room for the model, or put the model into the archive.",
        storage=True,
    ),
    Entry(
        "unpacking-folder-unusable",
        _unwritable("/tmp/models/", "/model-server/tmp"),
        "The folder where TorchServe or MMS unpacks archives is full or read-only.",
        "Set TEMP to a writable folder with room for every archive, and remove what earlier servers left there.",
        storage=True,
    ),
    Entry(
        "disk-unusable",
        (*_FULL, "failed to map segment"),
        "A folder that is written to is full, read-only or mounted noexec.",
        "Make room in the folder that the error names. If it is a compile cache: "
        + remedies.MOVE_CACHE
        + " Without safeserve, set TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR.",
        storage=True,
    ),
    Entry(
        "compiler-killed",
        ("Killed signal terminated program", "Terminated signal terminated program"),
        "The C++ compiler was killed.",
        remedies.IF_NOBODY_KILLED_IT,
        outside=True,
    ),
    Entry(
        "kernel-image-invalid",
        ("device kernel image is invalid",),
        "The driver cannot load a compiled kernel. Triton's own ptxas is usually of a newer CUDA major than the "
        "driver, "
        "as with triton 2.1 (CUDA 12.1) on driver 470 (CUDA 11.4). A cache from another GPU does the same. "
        "torch.compile compiles at the first request, so the start and the ping look healthy.",
        remedies.OTHER_PTXAS + " Eager mode is not affected. In AWS's cu118 images, set "
        "TRITON_PTXAS_PATH=/usr/local/cuda-11.8/bin/ptxas.",
        sure=LIKELY,
        rules_out=Need.TRITON,
        lasting=True,
    ),
    Entry(
        "ptxas-mismatch",
        (
            "Unsupported .version",
            "not defined for option 'gpu-name'",
            "Unknown option '-regAllocOptLevel'",
            "Triton only support CUDA 10.0",
        ),
        "The ptxas that triton runs does not suit this GPU or this triton.",
        "Unset TRITON_PTXAS_PATH if it is set. Otherwise use a torch whose triton knows this GPU.",
        rules_out=Need.TRITON,
        lasting=True,
    ),
    Entry(
        "triton-mismatch",
        (
            "name 'triton_key'",
            "name 'AttrsDescriptor'",
            "working triton installation",
            "cannot import name * from 'triton",
            "No module named 'triton",
            "module 'triton*has no attribute",
        ),
        "triton is missing, or is not the version that this torch was built with.",
        remedies.INSTALL_TRITON,
        rules_out=Need.TRITON,
        lasting=True,
    ),
    Entry(
        "gpu-too-old-for-triton",
        ("too old to be supported by the triton",),
        "Triton needs a GPU of sm_70 or later.",
        "Serve eagerly or with cuda-graphs, or use a newer GPU.",
        rules_out=Need.TRITON,
        lasting=True,
    ),
    Entry(
        "no-libcuda-link",
        ("libcuda.so cannot found", "cannot find -lcuda"),
        "Triton links against libcuda.so, and the container has only libcuda.so.1.",
        "Link libcuda.so to libcuda.so.1, or set TRITON_LIBCUDA_PATH to its folder.",
        rules_out=Need.TRITON,
    ),
    Entry(
        "no-c-compiler",
        ("Failed to find C compiler",),
        "Triton builds C at run time, and there is no compiler.",
        remedies.INSTALL_CC,
        rules_out=Need.TRITON,
    ),
    Entry(
        "no-python-headers",
        ("Python.h: No such file",),
        "Compiled kernels need Python's headers.",
        remedies.INSTALL_HEADERS,
        rules_out=Need.PYTHON_HEADERS,
    ),
    Entry(
        "no-cxx-compiler",
        ("No working C++ compiler", "no working C++ compiler"),
        "Inductor builds C++ for the CPU, and there is no compiler.",
        remedies.INSTALL_CXX,
        rules_out=Need.CXX,
    ),
    Entry(
        "shared-memory",
        ("out of resource: shared memory",),
        "A tuned kernel is too large for this GPU.",
        "Use the default mode on this GPU.",
        lasting=True,
    ),
    Entry(
        "capture-failed",
        ("when stream is capturing", "error during capture"),
        "The model waits for the GPU, or does other forbidden work, while a CUDA graph is recorded.",
        "Use the default mode, which records no CUDA graphs.",
        sticky=None,
        rules_out=Need.GRAPH_CAPTURE,
        lasting=True,
    ),
    Entry(
        "graph-output-reused",
        ("overwritten by a subsequent run",),
        "The output of a CUDA graph was kept past the next call.",
        "Clone outputs, and call torch.compiler.cudagraph_mark_step_begin() before each call; or use the default mode.",
        lasting=True,
    ),
    Entry(
        "graph-on-other-thread",
        ("assert torch._C._is_key_in_tls",),
        "CUDA graphs were used from a second thread.",
        "Call the model from one thread, or use the default mode.",
    ),
    Entry(
        "unknown-backend",
        ("Invalid backend", "cannot import the backend"),
        "No compile backend has that name.",
        "Check the spelling in the compile setting.",
    ),
    Entry(
        "python-too-new",
        ("not yet supported for torch.compile", "Dynamo is not supported on Python"),
        "This torch cannot compile on this Python.",
        "Use an older Python or a newer torch. Python 3.12 needs torch 2.4.",
    ),
    Entry(
        "untraceable",
        ("Constraints violated", "on data-dependent expression", "Unsupported: "),
        "The model's code cannot be captured as one graph.",
        remedies.LEAVE_OUT,
        lasting=True,
    ),
    Entry(
        "cached-library-truncated",
        (".so: file too short", "Bus error", "SIGBUS"),
        "A compiled library was cut short, or /dev/shm is full.",
        "Delete the compile cache. In a container, also raise --shm-size.",
        sure=LIKELY,
        sticky=True,
    ),
    Entry(
        "other-cpu",
        ("Illegal instruction", "SIGILL"),
        "Code that was compiled for one CPU ran on another.",
        "Delete the compile cache, and do not share it among kinds of machine.",
        sure=LIKELY,
        sticky=True,
    ),
    Entry(
        "recompiling",
        ("hit config.cache_size_limit", "hit config.recompile_limit"),
        "New input shapes kept forcing compiles, each of which stalled a request, until torch gave up.",
        "Compile with dynamic=True and warm batch 1 too, or use safeserve.compile.",
        Rank.SILENT,
    ),
    Entry(
        "not-compiled",
        ("WON'T CONVERT", "does not support bfloat16 compilation natively"),
        "torch.compile gave up, and the model runs eagerly.",
        "Run `safeserve doctor` for the reason. On a T4 or V100, use float16.",
        Rank.SILENT,
    ),
    Entry(
        "graphs-skipped",
        ("skipping cudagraphs due to",),
        "reduce-overhead runs without CUDA graphs.",
        "Keep every input on the GPU, or use the default mode.",
        Rank.SILENT,
    ),
)
