"""Runs a model over the rows of a file."""
