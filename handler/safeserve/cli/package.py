"""Write a .mar for TorchServe and MMS, or a model.tar.gz for SageMaker. Neither needs safeserve installed."""

import argparse
import shlex
from pathlib import Path

from safeserve.cli import flags
from safeserve.core.errors import StartError
from safeserve.core.log import log
from safeserve.deploy.archives import MAR, TAR, write_archive
from safeserve.deploy.registry import check_version
from safeserve.deploy.source import open_model
from safeserve.hosts.manifest import model_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="NAME.mar, or model.tar.gz")
    parser.add_argument("--model-version", default="1.0", metavar="VERSION", help="TorchServe's (default: 1.0)")
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    output: Path = parsed.output
    if not output.name.endswith((MAR, TAR)):
        raise StartError(f"The output must end in {MAR} or {TAR}; got {output}.")
    check_version(parsed.model_version)
    name = model_name(output.stem)
    with open_model(parsed.model, flags.given(parsed)) as source:
        log.info("packing %s", parsed.model)
        # This shell's variables are not stored: they describe this machine, not the archive.
        chosen = source.checkpoint.chosen({}, flags.given(parsed))
        write_archive(source.checkpoint, output, name, parsed.model_version, chosen)
    if output.name.endswith(TAR):
        print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB), for SageMaker's ModelDataUrl.")
        return 0
    command = ["torchserve", "--start", "--ncs", "--model-store", str(output.parent), "--models", output.name]
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB). To serve it at /predictions/{name}:")
    print(f"  {shlex.join(command)}")
    print("Requests then need the key in key_file.json, unless you add --disable-token-auth.")
    return 0
