"""Libraries that do not fit each other, or what another version saved."""

from safeserve.diagnostics.entry import LIKELY, Entry

_SAME_SKLEARN = (
    "Install the scikit-learn that trained the head, or run `safeserve package`, which stores a linear head as tensors."
)

ENTRIES = (
    Entry(
        "numpy-abi",
        (
            "compiled using NumPy 1.x",
            "Numpy is not available",
            "_ARRAY_API not found",
            "numpy.dtype size changed",
            "numpy.core.multiarray failed to import",
        ),
        "A package that was built for NumPy 1 runs with NumPy 2, or the reverse.",
        "With torch before 2.3 or scikit-learn before 1.4.2, run: pip install 'numpy<2'",
    ),
    Entry(
        "numpy-pickle",
        ("No module named 'numpy._core", "is not a known BitGenerator"),
        "A pickle from NumPy 2 is read by NumPy 1.",
        "Upgrade NumPy, or save the file again with NumPy 1.",
    ),
    Entry(
        "nvidia-libraries-mixed",
        (
            "undefined symbol: __nvJitLink",
            "undefined symbol: nccl",
            "undefined symbol: cublas",
            "cuDNN version incompatibility",
        ),
        "NVIDIA's libraries come from two CUDA versions: torch's own, and the system's.",
        "Take the system's CUDA off LD_LIBRARY_PATH, or install torch again in a fresh environment.",
        sure=LIKELY,
    ),
    Entry(
        "extension-abi",
        (
            "undefined symbol: _ZN*c10",
            "undefined symbol: _ZN*at",
            "undefined symbol: _ZN*torch",
            "operator torchvision::nms does not exist",
            "compiled with different CUDA",
        ),
        "A compiled extension, such as flash-attn, xformers or torchvision, was built for another torch.",
        "Install the extension's build for this very torch, or uninstall it. Check that requirements.txt does not "
        "replace the image's torch.",
    ),
    Entry(
        "missing-library",
        ("cannot open shared object file",),
        "A shared library is missing.",
        "Install the package that holds it. For a CUDA library, match the CUDA major that the importing package was "
        "built for.",
        sure=LIKELY,
    ),
    Entry(
        "old-system-library",
        ("version `GLIBC",),
        "A package needs a newer C or C++ library than the image has.",
        "Use a newer base image, or an older build of the package.",
    ),
    Entry(
        "bitsandbytes-setup",
        ("CUDA Setup failed despite GPU", "bitsandbytes was compiled without GPU support"),
        "bitsandbytes has no binary for this CUDA.",
        "Upgrade bitsandbytes, or serve merged weights without it.",
    ),
    Entry(
        "peft-config-newer",
        ("Config.__init__() got an unexpected keyword argument",),
        "An adapter's config was saved by a newer PEFT.",
        "Upgrade peft, or merge the adapter where it was trained.",
        sure=LIKELY,
    ),
    Entry(
        "hub-client-skew",
        ("cannot import name * from 'huggingface_hub",),
        "huggingface_hub does not suit setfit, sentence-transformers or transformers.",
        "Upgrade them together. For setfit 1.0.3, run: pip install huggingface_hub==0.23.0",
    ),
    Entry(
        "transformers-skew",
        (
            "cannot import name * from 'transformers",
            "cannot import name * from 'accelerate",
            "cannot import name * from 'peft",
            "has no attribute encode_plus",
            "has no attribute 'encode_plus'",
        ),
        "The handler, or a library such as PEFT or SageMaker's toolkit, was written for another version of "
        "transformers.",
        "Pin the versions that the model was trained with. SageMaker's toolkit and TorchServe's example need "
        "transformers<5.",
    ),
    Entry(
        "torch-too-old",
        ("module 'torch*has no attribute", "require users to upgrade torch to at least", "Disabling PyTorch because"),
        "A library needs a newer torch than is installed.",
        "Upgrade torch, or pin transformers to the image's own version.",
        sure=LIKELY,
    ),
    Entry(
        "setuptools",
        ("No module named 'pkg_resources'", "from 'pkg_resources'"),
        "setuptools is too new for a package that imports pkg_resources.",
        "Run: pip install 'setuptools<70'",
    ),
    Entry(
        "protobuf",
        ("Descriptors cannot*be created directly",),
        "protobuf is too new for generated code.",
        "Run: pip install 'protobuf<3.21'",
    ),
    Entry(
        "sentence-transformers-newer",
        (
            "No module named 'sentence_transformers.",
            "unexpected keyword argument 'include_prompt'",
            "unexpected keyword argument 'pooling_mode",
        ),
        "The model was saved by a newer sentence-transformers.",
        "Upgrade it, or serve with safeserve, which reads both layouts.",
    ),
    Entry(
        "sklearn-pickle",
        (
            "has no attribute 'multi_class'",
            "has no attribute 'monotonic_cst'",
            "node array from the pickle",
            "No module named 'sklearn.",
            "Can't get attribute * 'sklearn",
        ),
        "A scikit-learn model was pickled by another version.",
        _SAME_SKLEARN,
    ),
    Entry(
        "pickled-class-missing",
        ("Can't get attribute",),
        "A pickle names a class that this process does not have.",
        "Ship the module that defines it, or save a state_dict instead of the object.",
    ),
    Entry(
        "tokenizers-too-old",
        ("did not match any variant of untagged enum", "Tokenizer class * does not exist"),
        "The tokenizer was saved by a newer tokenizers or transformers.",
        "Upgrade both to the versions that saved it.",
    ),
    Entry(
        "architecture-unknown",
        ("does not recognize this architecture", "`rope_scaling` must be a dictionary", "Unsupported model type"),
        "The model is newer than this transformers or server.",
        "Upgrade it, or use a newer image.",
    ),
    Entry(
        "java-version",
        ("UnsupportedClassVersionError", "java not found"),
        "The host needs Java 17.",
        "Install it (apt-get install openjdk-17-jre-headless), and check JAVA_HOME.",
    ),
    Entry(
        "requirements-failed",
        ("failed to install required packages", "Custom pip package installation failed"),
        "The archive's requirements.txt could not be installed.",
        "Read pip's lines above this one. An endpoint without a network cannot install anything.",
    ),
    Entry(
        "missing-module",
        ("No module named",),
        "A Python package is not installed where the worker runs.",
        "Install it in the image, or list it in the archive's requirements. TorchServe reads those only with "
        "install_py_dep_per_model=true.",
    ),
)
