"""Failures of CUDA, the driver and the hardware."""

from safeserve.diagnostics import remedies
from safeserve.diagnostics.entry import LIKELY, POSSIBLE, Entry, Rank

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "MemoryError", "bad_alloc")
_INDEX_ASSERT = ("srcIndex < srcSelectDimSize", "Assertion*index out of bounds", "Assertion*gather kernel index")
_KERNEL_FAULT = (
    "illegal memory access",
    "misaligned address",
    "unspecified launch failure",
    "an illegal instruction was",
)
_CHECK_IDS = (
    "Check that len(tokenizer) is at most the embedding's rows, and that no input is longer than the model's "
    "positions. "
    "`safeserve check MODEL` does both."
)

ENTRIES = (
    Entry(
        "java-out-of-memory",
        ("java.lang.OutOfMemoryError",),
        "The host's JVM ran out of memory, not the model.",
        "Raise -Xmx in vmargs, or lower job_queue_size and max_request_size.",
        sticky=True,
    ),
    Entry(
        "out-of-memory",
        OUT_OF_MEMORY,
        "Memory ran out.",
        remedies.MORE_MEMORY + " Each worker holds its own copy of the model.",
    ),
    Entry(
        "wrong-tokenizer",
        _INDEX_ASSERT,
        "An index was out of range in an embedding lookup, and every CUDA or cuBLAS error after it only follows from "
        "that. "
        "The log shows id 50256, which belongs to the English GPT-2 tokenizer, so the model probably has a smaller "
        "vocabulary.",
        "Load the tokenizer that the model was trained with; changing the pad id only hides the fault. " + _CHECK_IDS,
        sure=LIKELY,
        sticky=True,
        given=("eos_token_id*50256",),
    ),
    Entry(
        "index-out-of-range",
        _INDEX_ASSERT,
        "An index was out of range: a token id beyond the embedding, as from a wrong tokenizer, or a position beyond "
        "the "
        "model's length. Every CUDA or cuBLAS error after it only follows from that.",
        _CHECK_IDS,
        sticky=True,
    ),
    Entry(
        "nan-in-sampling",
        ("probability tensor contains either",),
        "The model's logits held NaN or infinity when it sampled.",
        "Use bfloat16 or float32 instead of float16, pass an attention mask, and do not sample at temperature 0.",
        sticky=None,
    ),
    Entry(
        "no-kernel-image",
        ("no kernel image is available", "is not compatible with the current PyTorch installation"),
        "torch or an extension has no kernels for this GPU's sm, so eager fails too.",
        remedies.OTHER_TORCH_BUILD,
        lasting=True,
    ),
    Entry(
        "driver-too-old",
        ("unsupported toolchain", "driver on your system is too old", "driver version is insufficient"),
        "The code was built for a newer CUDA than the driver runs.",
        remedies.NEWER_DRIVER,
    ),
    Entry(
        "wrong-compat-library",
        ("cuda driver combination", "forward compatibility was attempted"),
        "A cuda-compat library is in use that does not suit the host's driver or GPU.",
        "Take cuda-compat off LD_LIBRARY_PATH.",
    ),
    Entry(
        "driver-updated",
        ("Driver/library version mismatch",),
        "The driver was updated under a running kernel.",
        "Reboot the host.",
    ),
    Entry(
        "no-gpu",
        (
            "Found no NVIDIA driver",
            "No CUDA GPUs are available",
            "no CUDA-capable device",
            "torch.cuda.is_available() is False",
        ),
        "The code asks for a GPU, and the process sees none.",
        "Use a GPU instance and image, with --gpus all; or load with map_location='cpu'.",
    ),
    Entry(
        "cpu-build", ("Torch not compiled with CUDA",), "This torch is a CPU build.", "Install a CUDA build of torch."
    ),
    Entry(
        "no-such-gpu",
        ("invalid device ordinal",),
        "The code names a GPU number that this process does not have.",
        "Use the host's gpu_id, and check CUDA_VISIBLE_DEVICES.",
    ),
    Entry(
        "forked-cuda",
        ("Cannot re-initialize CUDA in forked",),
        "CUDA was used before a fork.",
        "Set preload to false; in MMS, preload_model.",
        sticky=True,
    ),
    Entry(
        "hardware",
        ("uncorrectable ECC", "fallen off the bus", *(f"Xid (*): {number}," for number in (48, 64, 74, 79, 94, 95))),
        "The GPU is faulty.",
        "Replace the machine.",
        sticky=True,
    ),
    Entry(
        "tgi-health-check",
        _KERNEL_FAULT,
        "An illegal memory access, during TGI's health check. That check sent a prompt of several tokens with a single "
        "cache "
        "block, which overruns when a block holds one token, as with flashinfer and prefix caching. The warm-up does "
        "not go that way.",
        "Upgrade TGI: a later version's health check sends one token. Until then, try ATTENTION=paged and "
        "PREFIX_CACHING=0.",
        sure=LIKELY,
        sticky=True,
        given=("health:prefill",),
    ),
    Entry(
        "kernel-fault",
        _KERNEL_FAULT,
        "A kernel touched memory that it must not. CUDA reports this late, so the traceback may name a bystander.",
        "Find the kernel with CUDA_LAUNCH_BLOCKING=1. Try without compiled modes and custom kernels.",
        sticky=True,
    ),
    Entry(
        "unmerged-adapter",
        ("invalid configuration argument",),
        "A kernel was launched with an empty or oversized shape. The log hints at PEFT, so the checkpoint may hold an "
        "unmerged "
        "adapter or 4-bit weights, whose extra tensors a quantiser does not expect. The log does not prove that.",
        "List the checkpoint's tensor names. If they hold lora_, base_layer or absmax, load it in half precision, call "
        "merge_and_unload(), and save that. Retrying as it is will not help.",
        sure=POSSIBLE,
        given=("peft", "PEFT", "lora_", "LoRA", "adapter_"),
    ),
    Entry(
        "bad-launch",
        ("invalid configuration argument",),
        "A kernel was launched with an empty or oversized shape.",
        "Look for an empty or unexpected tensor, with CUDA_LAUNCH_BLOCKING=1.",
        sure=LIKELY,
    ),
    Entry(
        "mixed-devices",
        ("Expected all tensors to be on the same device",),
        "The model and its inputs are on different devices.",
        "Move both to the host's gpu_id.",
    ),
    Entry(
        "half-on-cpu",
        ("not implemented for 'Half'",),
        "A float16 model runs on the CPU.",
        "Load it in float32, or on a GPU.",
    ),
    Entry(
        "gpu-too-old-for-kernel",
        ("FlashAttention only supports Ampere", "Bfloat16 is only supported on GPUs"),
        "That kernel needs sm_80 or later.",
        "Use SDPA attention and float16, or a newer GPU.",
    ),
    Entry(
        "device-assert",
        ("device-side assert triggered",),
        "A kernel's assertion failed, usually for an index out of range. Its own line is not in this log.",
        "Check that the tokenizer belongs to this model. On the CPU, the same input gives a clear error.",
        Rank.SYMPTOM,
        LIKELY,
        sticky=True,
    ),
    Entry(
        "cublas",
        ("CUBLAS_STATUS_", "CUDNN_STATUS_"),
        "cuBLAS or cuDNN failed. That mostly follows an earlier assertion, or else means that GPU memory ran out.",
        "Look for an Assertion line in the worker's standard error, and try the same input on the CPU.",
        Rank.SYMPTOM,
        POSSIBLE,
        sticky=None,
    ),
    Entry(
        "nccl",
        ("NCCL error", "Watchdog caught collective"),
        "GPUs lost touch with each other.",
        "Read the other ranks' logs. In a container, raise --shm-size.",
        Rank.SYMPTOM,
        POSSIBLE,
        sticky=True,
    ),
)
