"""Writes, fetches and publishes model archives."""

BROKEN_MODEL = 3  # the exit code of a child that has found the model unfit to serve
