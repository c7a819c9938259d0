"""The mode native on a GPU: the same networks, on torch's operations. Nothing here needs Triton."""
