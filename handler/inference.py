"""The entry for tools that want a handler file, such as torch-model-archiver."""

from safeserve.handler import handle

__all__ = ["handle"]
