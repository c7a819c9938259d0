"""Write a .mar that plain TorchServe serves where safeserve is not installed."""

import argparse
import re
import shlex
from pathlib import Path

from safeserve.cli import flags
from safeserve.core.errors import StartError
from safeserve.core.log import log
from safeserve.deploy.mar import write_mar
from safeserve.deploy.source import open_model
from safeserve.hosts.manifest import model_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="NAME.mar", help="names the model too")
    parser.add_argument("--model-version", default="1.0", metavar="VERSION", help="TorchServe's (default: 1.0)")
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    output: Path = parsed.output
    if output.suffix != ".mar":
        raise StartError(f"The output must end in .mar; got {output}.")
    if not re.fullmatch(r"\w[\w.-]*", parsed.model_version, re.ASCII):  # It becomes part of a URL.
        raise StartError(f"--model-version must be like 2, 1.1 or v3-rc; got {parsed.model_version!r}.")
    name = model_name(output.stem)
    with open_model(parsed.model) as source:
        log.info("packing %s", parsed.model)
        # This shell's variables are not stored: they describe this machine, not the archive.
        chosen = source.checkpoint.chosen({}, flags.given(parsed))
        write_mar(source.checkpoint, output, name, parsed.model_version, chosen)
    command = ["torchserve", "--start", "--ncs", "--model-store", str(output.parent), "--models", output.name]
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB). To serve it at /predictions/{name}:")
    print(f"  {shlex.join(command)}")
    print("Requests then need the key in key_file.json, unless you add --disable-token-auth.")
    return 0
