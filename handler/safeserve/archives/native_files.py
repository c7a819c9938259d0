"""`python -m safeserve.archives.native_files FOLDER` writes what an archive carries for the mode native.

It reads a checkpoint and its settings from standard input.
"""

import pickle
import sys
from pathlib import Path

from safeserve.cache import array_file, prebuilt
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings
from safeserve.engine.native import without_torch
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.files import NativeFiles


def export(checkpoint: Checkpoint, settings: Settings, folder: Path) -> None:
    files = NativeFiles(checkpoint, identity.take(checkpoint), settings)
    answers = (
        _of_stock_model(checkpoint, settings) if extras.has_torch() else without_torch.record(checkpoint, settings)
    )
    file = answers.as_file(files.subject)
    array_file.write(folder / prebuilt.ANSWERS, file.about, file.arrays)


def _of_stock_model(checkpoint: Checkpoint, settings: Settings) -> Answers:
    import torch

    from safeserve.engine.device import Device
    from safeserve.engine.stock.encoder.model import StockEncoderModel
    from safeserve.engine.stock.interface import Setup

    torch.set_num_threads(1)  # so that equal inputs give equal bytes
    return StockEncoderModel(Setup(checkpoint, Device(), settings)).record()


if __name__ == "__main__":
    try:
        model, chosen = pickle.load(sys.stdin.buffer)
        export(model, chosen, Path(sys.argv[1]))
    except (FatalError, NotImplementedError) as error:
        sys.exit(str(error))
