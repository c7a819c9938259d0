"""The entry for SageMaker's inference toolkits, and for tools that want a handler file, such as torch-model-archiver.

Your own input_fn and output_fn go in hooks.py, beside this file.
"""

from safeserve.handler import handle
from safeserve.hosts.toolkit import model_fn, transform_fn

__all__ = ["handle", "model_fn", "transform_fn"]
