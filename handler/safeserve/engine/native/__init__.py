"""The mode native: a family's forward pass, on our kernels, on NumPy or on torch. Only on_torch/ imports torch."""
