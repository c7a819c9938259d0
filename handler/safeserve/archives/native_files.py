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
from safeserve.encoders.load import load_encoder
from safeserve.engine import recording
from safeserve.engine.kernels import build, quantize
from safeserve.engine.native.files import ANSWERS, NativeFiles, kernels_name
from safeserve.tasks.load import load_task


def export(checkpoint: Checkpoint, settings: Settings, folder: Path) -> None:
    torch.set_num_threads(1)  # so that equal inputs give equal bytes
    files = NativeFiles(checkpoint, identity.take(checkpoint), settings)
    task = load_task(checkpoint, settings, load_encoder(checkpoint, settings))
    precision = "int16" if task.smooth and not quantize.is_tiny(task.encoder.model) else "float32"
    answers = recording.record(task, files.subject, precision).as_file()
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
