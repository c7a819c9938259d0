"""`python -m safeserve.archives.native_files FOLDER` writes what an archive carries for the mode native.

It reads a checkpoint, its settings and whether to record answers from standard input, and prints any warning.
"""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from safeserve.cache import array_file, prebuilt
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import machine
from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings
from safeserve.engine.device import Device
from safeserve.engine.native.files import NativeFiles, write_kernels
from safeserve.engine.native.kernels import build
from safeserve.engine.stock.encoder.model import StockEncoderModel
from safeserve.engine.stock.interface import Setup


def export(checkpoint: Checkpoint, settings: Settings, folder: Path, with_answers: bool = True) -> None:
    torch.set_num_threads(1)  # so that equal inputs give equal bytes
    files = NativeFiles(checkpoint, identity.take(checkpoint), settings)
    if with_answers:
        answers = StockEncoderModel(Setup(checkpoint, Device(), settings, bytes)).record().as_file(files.subject)
        array_file.write(folder / prebuilt.ANSWERS, answers.about, answers.arrays)
    levels = [build.NEON] if build.NEON in build.levels_here() else build.X86_LEVELS
    try:
        with ThreadPoolExecutor(machine.cpu_limit()) as pool:
            for level, library in zip(levels, pool.map(files.built_kernels, levels), strict=True):
                write_kernels(folder, level, library)
    except OSError as error:
        print(f"the archive has no kernels, so a server needs g++ to run it natively: {error}")


if __name__ == "__main__":
    try:
        model, chosen, answered = pickle.load(sys.stdin.buffer)
        export(model, chosen, Path(sys.argv[1]), answered)
    except (FatalError, NotImplementedError) as error:
        sys.exit(str(error))
