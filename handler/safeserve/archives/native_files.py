"""`python -m safeserve.archives.native_files FOLDER` writes what an archive carries for the mode native.

It reads a checkpoint and its settings from standard input, and prints a warning for what it has to leave out.
"""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from safeserve.cache import array_file
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import machine
from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings
from safeserve.engine.device import Device
from safeserve.engine.native.files import ANSWERS, NativeFiles, kernels_name
from safeserve.engine.native.kernels import build
from safeserve.engine.stock.encoder.model import StockEncoderModel
from safeserve.engine.stock.interface import Setup


def export(checkpoint: Checkpoint, settings: Settings, folder: Path) -> None:
    torch.set_num_threads(1)  # so that equal inputs give equal bytes
    files = NativeFiles(checkpoint, identity.take(checkpoint), settings)
    answers = StockEncoderModel(Setup(checkpoint, Device(), settings, bytes)).record().as_file(files.subject)
    array_file.write(folder / ANSWERS, answers.about, answers.arrays)
    try:
        with ThreadPoolExecutor(machine.cpu_limit()) as pool:
            for level, file in zip(build.X86_LEVELS, pool.map(files.built_kernels, build.X86_LEVELS), strict=True):
                array_file.write(folder / kernels_name(level), file.about, file.arrays)
    except OSError as error:
        print(f"the archive has no kernels, so a server needs g++ to run it natively: {error}")


if __name__ == "__main__":
    try:
        model, chosen = pickle.load(sys.stdin.buffer)
        export(model, chosen, Path(sys.argv[1]))
    except (FatalError, NotImplementedError) as error:
        sys.exit(str(error))
