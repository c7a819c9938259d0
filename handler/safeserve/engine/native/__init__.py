"""The mode native: our own forward passes, which need no compile. An encoder on a CPU needs no torch either."""
