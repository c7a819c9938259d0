"""The mode native on a GPU, and wherever our kernels do not apply: the same networks, on torch's operations."""
