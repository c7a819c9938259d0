"""Integer layers and our kernels, as parts of a torch model."""
