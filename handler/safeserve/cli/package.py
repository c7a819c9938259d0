"""Write a .mar for TorchServe and MMS, or a model.tar.gz for SageMaker. Neither needs safeserve installed."""

import argparse
import dataclasses
import pickle
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from safeserve.archives.registry import check_version
from safeserve.archives.source import open_model
from safeserve.archives.writer import MAR, TAR, left_out, write_archive
from safeserve.cache import prebuilt
from safeserve.cache.store import Artifact
from safeserve.checkpoint.folder import Checkpoint
from safeserve.cli import flags
from safeserve.cli.check import climb
from safeserve.core import modes
from safeserve.core.errors import Failure, FatalError
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.families import why_not_native
from safeserve.hosts.jvm.manifest import model_name
from safeserve.ipc.messages import ModelSpec
from safeserve.tools.comparison.compare import compare

_MOST_LISTED = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o FILE [options]"
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="NAME.mar, or model.tar.gz")
    parser.add_argument("--model-version", metavar="VERSION", help="shown as model_version (a .mar's default: 1.0)")
    parser.add_argument("--compiled", action="store_true", help="compile now, so that machines like this one need not")
    flags.add_no_compare(parser)
    flags.add_settings(parser, flags.STORED)


def run(parsed: argparse.Namespace) -> int:
    output: Path = parsed.output
    if not output.name.endswith((MAR, TAR)):
        raise FatalError(f"The output must end in {MAR} or {TAR}; got {output}.")
    if parsed.model_version is not None:
        check_version(parsed.model_version)
    name = model_name(output.stem)
    with open_model(parsed.model, flags.given(parsed)) as source:
        log.info("packing %s", parsed.model)
        # This shell's variables are not stored: they describe this machine, not the archive.
        chosen = source.checkpoint.chosen({}, flags.given(parsed))
        if parsed.compare:
            comparison = compare(source.checkpoint, Settings(**chosen))
            if comparison.differences:
                raise FatalError(f"No archive was written. {comparison}")
            print(comparison)
        write(source.checkpoint, output, name, parsed.model_version, chosen, parsed.compiled)
    if output.name.endswith(TAR):
        print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB), for SageMaker's ModelDataUrl.")
        return 0
    command = ["torchserve", "--start", "--ncs", "--model-store", str(output.parent), "--models", output.name]
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB). To serve it at /predictions/{name}:")
    print(f"  {shlex.join(command)}")
    print("Requests then need the key in key_file.json, unless you add --disable-token-auth.")
    return 0


def write(
    checkpoint: Checkpoint, output: Path, name: str, version: str | None, chosen: dict[str, Any], compiled: bool
) -> None:
    """Packing can change the weights, as by merging an adapter. So what is prepared is a first archive's model."""
    settings = Settings(**chosen)
    if others := left_out(checkpoint, chosen):
        more = f", and {len(others) - _MOST_LISTED:,} more" if len(others) > _MOST_LISTED else ""
        print(f"Left out, since the model does not need them: {', '.join(others[:_MOST_LISTED])}{more}.")
    merged = dataclasses.replace(checkpoint.under(settings), adapter=None)
    native = modes.NATIVE in modes.ladder("cpu", settings.compile, served=True) and not (
        merged.generates or why_not_native(merged)
    )
    native = native and settings.device != "cuda"  # What is prepared is for a CPU.
    if not native and not compiled:
        write_archive(checkpoint, output, name, version, chosen)
        return
    with scratch_folder("package") as scratch:
        first, prepared = Path(scratch, name + MAR), Path(scratch, "prepared")
        prepared.mkdir()
        write_archive(checkpoint, first, name, version, chosen)
        with open_model(str(first)) as source:
            if compiled:
                _compile(source.checkpoint, settings, prepared / prebuilt.FOLDER)
            if native:
                _prepare_native(source.checkpoint, settings, prepared / prebuilt.NATIVE_FOLDER)
            write_archive(source.checkpoint, output, name, version, chosen, prepared)


def _prepare_native(packed: Checkpoint, settings: Settings, folder: Path) -> None:
    """An archive without these files still serves, so a failure is only a warning."""
    log.info("recording the model's answers, and building the kernels for the mode native")
    command = [sys.executable, "-m", "safeserve.archives.native_files", str(folder)]
    done = subprocess.run(command, input=pickle.dumps((packed.under(settings), settings)), capture_output=True)
    said = (done.stderr if done.returncode else done.stdout).decode(errors="replace").strip().splitlines()[-1:]
    if done.returncode:
        log.warning("the archive will start eagerly: %s", *said or ["its model crashed on loading"])
    elif said:
        log.warning("%s", *said)


def _compile(packed: Checkpoint, settings: Settings, compiled: Path) -> None:
    device = settings.device if settings.device != "auto" else "cuda" if driver.gpus() else "cpu"
    if modes.AOT not in modes.ladder(device, settings.compile):
        raise FatalError("--compiled stores the aot mode, which this model would not try. Add --compile aot.")
    status, startup_report = climb(
        ModelSpec(packed.root, dataclasses.replace(settings, compile=(modes.AOT, modes.EAGER)))
    )
    if status["mode"] != modes.AOT:
        cause, remedy = (status["attempts"][0][key] for key in ("cause", "remedy"))
        raise FatalError(f"No archive was written, since aot did not pass here: {Failure(cause, remedy)}")
    precision = startup_report.info.compiled_as
    folder = next(each for each in startup_report.cache_folders if Artifact(each, modes.AOT, precision).intact())
    prebuilt.Prebuilt(folder, precision, startup_report.info.kernels).export(compiled, startup_report.fingerprint)
    log.info("compiled in %s, for %s", precision, ", ".join(map(" ".join, startup_report.fingerprint.items())))
