"""A model inside a Python program, with no server."""
