"""Write a .mar for TorchServe and MMS, or a model.tar.gz for SageMaker. Neither needs safeserve installed."""

import argparse
import dataclasses
import shlex
import tempfile
from pathlib import Path
from typing import Any

from safeserve.archives.registry import check_version
from safeserve.archives.source import open_model
from safeserve.archives.writer import MAR, TAR, write_archive
from safeserve.cache.prebuilt import Prebuilt
from safeserve.cache.store import Artifact
from safeserve.checkpoint.folder import Checkpoint
from safeserve.cli import flags
from safeserve.cli.check import climb
from safeserve.comparison.compare import compare
from safeserve.core import modes
from safeserve.core.errors import Failure, FatalError
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.hosts.manifest import model_name
from safeserve.ipc.messages import ModelSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o FILE [options]"
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="NAME.mar, or model.tar.gz")
    parser.add_argument("--model-version", metavar="VERSION", help="shown as model_version (a .mar's default: 1.0)")
    parser.add_argument("--compiled", action="store_true", help="compile now, so that machines like this one need not")
    flags.add_no_compare(parser)
    flags.add_settings(parser)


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
        write = _write_compiled if parsed.compiled else write_archive
        write(source.checkpoint, output, name, parsed.model_version, chosen)
    if output.name.endswith(TAR):
        print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB), for SageMaker's ModelDataUrl.")
        return 0
    command = ["torchserve", "--start", "--ncs", "--model-store", str(output.parent), "--models", output.name]
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB). To serve it at /predictions/{name}:")
    print(f"  {shlex.join(command)}")
    print("Requests then need the key in key_file.json, unless you add --disable-token-auth.")
    return 0


def _write_compiled(
    checkpoint: Checkpoint, output: Path, name: str, version: str | None, chosen: dict[str, Any]
) -> None:
    """Packing can change the weights, as by merging an adapter. So what is compiled is a first archive's model."""
    with tempfile.TemporaryDirectory() as scratch:
        first, compiled = Path(scratch, name + MAR), Path(scratch, "compiled")
        write_archive(checkpoint, first, name, version, chosen)
        with open_model(str(first)) as source:
            packed = source.checkpoint
            settings = Settings(**chosen)
            device = settings.device if settings.device != "auto" else "cuda" if driver.gpus() else "cpu"
            if modes.AOT not in modes.ladder(device, settings.compile):
                raise FatalError("--compiled stores the aot mode, which this model would not try. Add --compile aot.")
            settings = dataclasses.replace(settings, compile=(modes.AOT, modes.EAGER))
            status, startup_report = climb(ModelSpec(packed.root, settings))
            if status["mode"] != modes.AOT:
                cause, remedy = (status["attempts"][0][key] for key in ("cause", "remedy"))
                raise FatalError(f"No archive was written, since aot did not pass here: {Failure(cause, remedy)}")
            precision = startup_report.info.compiled_as
            folder = next(
                each for each in startup_report.cache_folders if Artifact(each, modes.AOT, precision).intact()
            )
            Prebuilt(folder, precision, startup_report.info.kernels).export(compiled, startup_report.fingerprint)
            write_archive(packed, output, name, version, chosen, compiled)
    log.info("compiled in %s, for %s", precision, ", ".join(map(" ".join, startup_report.fingerprint.items())))
