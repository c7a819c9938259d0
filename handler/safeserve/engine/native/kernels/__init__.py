"""Our own kernels for linear layers and attention, and quantization."""
