"""A TorchServe handler for SetFit and Hugging Face text models that compiles under a probe."""

__version__ = "0.1.0"
