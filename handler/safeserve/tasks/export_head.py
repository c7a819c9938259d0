"""`python -m safeserve.tasks.export_head MODEL OUTPUT` writes a SetFit folder's head as tensors, if it is linear."""

import sys
from pathlib import Path

from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import StartError
from safeserve.tasks.linear import Linear
from safeserve.tasks.setfit import SetFit

if __name__ == "__main__":
    try:
        head = SetFit(inspect(Path(sys.argv[1]))).head
    except StartError as error:
        sys.exit(str(error))
    if isinstance(head, Linear):
        head.save(Path(sys.argv[2]))
