"""Remedies that the rules and the known failures share."""

INSTALL_CXX = "Install g++ (apt-get install g++), or point CXX at one."
INSTALL_CC = "Install gcc (apt-get install gcc), or point CC at one."
INSTALL_HEADERS = "Install Python's headers (apt-get install python3-dev)."
INSTALL_TRITON = "Install the triton version that this torch pins. `safeserve doctor` prints the pip line."
MOVE_CACHE = "Set cache_dir to a private, writable folder with free space, on a mount that allows execution."
NEWER_DRIVER = "Use a newer driver (on SageMaker, a newer InferenceAmiVersion), or a torch built for an older CUDA."
NEWER_GPU = "Use a newer GPU."
OTHER_TORCH_BUILD = "Install a torch build that covers this GPU."
OTHER_PTXAS = (
    "Point TRITON_PTXAS_PATH at a ptxas that suits both this GPU and the driver's CUDA major, "
    "or use a newer driver (on SageMaker, a newer InferenceAmiVersion)."
)
MORE_MEMORY = "Lower batch_tokens or precision, or use a machine with more memory."
IF_NOBODY_KILLED_IT = "If nobody killed it, memory ran out. " + MORE_MEMORY
HUNG = "If it was only slow, raise hang_timeout."
SLOW_COMPILE = "Raise compile_timeout, or leave this mode out."
LEAVE_OUT = "Leave this mode out of the compile setting. If it uses torch, try another version of that."
TRUST_BACKEND = "If you trust it, set trust_remote_code, or name it yourself with --compile or SAFESERVE_COMPILE."
TESTED_VERSIONS = "Install the versions in requirements.txt."
NO_ACTION = "This needs no action."
MAY_RUN_PYTHON = "The model runs in child processes, so this user must be able to start Python, and more processes."
