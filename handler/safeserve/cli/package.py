"""Write a .mar for TorchServe and MMS, or a model.tar.gz for SageMaker. Neither needs safeserve installed."""

import argparse
import dataclasses
import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from safeserve.archives.registry import check_version
from safeserve.archives.source import open_model
from safeserve.archives.writer import MAR, TAR, left_out, write_archive
from safeserve.aws import images
from safeserve.cache import array_file, prebuilt
from safeserve.cache.store import Artifact
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.older_tokenizers import Described
from safeserve.cli import flags
from safeserve.cli.check import climb
from safeserve.core import extras, modes
from safeserve.core.errors import Failure, FatalError
from safeserve.core.files import read_json
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.families import why_not_native
from safeserve.hosts.jvm.manifest import model_name
from safeserve.ipc.messages import ModelSpec
from safeserve.tools.comparison.compare import compare, require_answers_without_torch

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
            require_answers_without_torch(source.checkpoint, Settings(**chosen))
            comparison = compare(source.checkpoint, Settings(**chosen))
            if comparison.differences:
                raise FatalError(f"No archive was written. {comparison}")
            print(comparison)
        tokenizer = write(source.checkpoint, output, name, parsed.model_version, chosen, parsed.compiled)
        if tokenizer is None and isinstance(source.checkpoint.tokenizer, Path):
            tokenizer = read_json(source.checkpoint.tokenizer / "tokenizer.json")
    if output.name.endswith(TAR):
        if why := images.why_unreadable_in_old_image(tokenizer or {}):
            log.warning("%s The archive needs a newer image.", why)
        print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB), for SageMaker's ModelDataUrl.")
        return 0
    command = ["torchserve", "--start", "--ncs", "--model-store", str(output.parent), "--models", output.name]
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB). To serve it at /predictions/{name}:")
    print(f"  {shlex.join(command)}")
    print("`safeserve properties > config.properties` writes the settings that suit it.")
    print("Requests then need the key in key_file.json, unless you add --disable-token-auth.")
    return 0


def records_answers(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether its archive gets the stock model's answers, from which the mode native starts on a CPU."""
    served = checkpoint.under(settings)
    on_ladder = modes.NATIVE in modes.ladder("cpu", settings.compile, served=True) and settings.device != "cuda"
    return on_ladder and not served.generates and not why_not_native(served)


def write(
    checkpoint: Checkpoint, output: Path, name: str, version: str | None, chosen: dict[str, Any], compiled: bool
) -> Described | None:
    """Returns the tokenizer that the archive carries with its answers, if it has any.

    Packing can change the weights, as by merging an adapter. So what is prepared is a first archive's model.
    """
    settings = Settings(**chosen)
    if others := left_out(checkpoint, chosen):
        more = f", and {len(others) - _MOST_LISTED:,} more" if len(others) > _MOST_LISTED else ""
        print(f"Left out, since the model does not need them: {', '.join(others[:_MOST_LISTED])}{more}.")
    native = records_answers(checkpoint, settings)
    if not native and not compiled:
        write_archive(checkpoint, output, name, version, chosen)
        return None
    with scratch_folder("package") as scratch:
        first, prepared = Path(scratch, name + MAR), Path(scratch, "prepared")
        prepared.mkdir()
        write_archive(checkpoint, first, name, version, chosen)
        with open_model(str(first)) as source:
            if compiled:
                _compile(source.checkpoint, settings, prepared / prebuilt.FOLDER)
            if native:
                _record_answers(source.checkpoint, settings, prepared / prebuilt.NATIVE_FOLDER)
            write_archive(source.checkpoint, output, name, version, chosen, prepared)
        answers = array_file.read(prepared / prebuilt.NATIVE_FOLDER / prebuilt.ANSWERS)
        return json.loads(answers.arrays["tokenizer"].tobytes()) if answers else None


def _record_answers(packed: Checkpoint, settings: Settings, folder: Path) -> None:
    """An archive without them still serves, so a failure is only a warning."""
    log.info("recording the model's answers")
    command = [sys.executable, "-m", "safeserve.archives.native_files", str(folder)]
    done = subprocess.run(command, input=pickle.dumps((packed.under(settings), settings)), capture_output=True)
    said = done.stderr.decode(errors="replace").strip().splitlines()
    if done.returncode:
        log.warning("the archive will start eagerly: %s", said[-1] if said else "its model crashed on loading")


def _compile(packed: Checkpoint, settings: Settings, compiled: Path) -> None:
    extras.require("torch", "--compiled stores a model that torch has compiled")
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
    prebuilt.Prebuilt(folder, precision).export(compiled, startup_report.fingerprint)
    log.info("compiled in %s, for %s", precision, ", ".join(map(" ".join, startup_report.fingerprint.items())))
