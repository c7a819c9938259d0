"""Say whether torch.compile can work on this machine, or on one that you describe, and how to fix it."""

import argparse
import dataclasses
import json
import re
from typing import Any

from safeserve.cli import flags, report
from safeserve.core.errors import FatalError
from safeserve.diagnostics import tables, what_if
from safeserve.diagnostics.stack import Stack, cuda_of_tag
from safeserve.tools.diagnosis import doctor


def _sm(text: str) -> int:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.lower())):
        raise argparse.ArgumentTypeError("must be like 75, 7.5 or sm_75")
    return int(found[1] + found[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--no-run", action="store_true", help="check the versions only, and compile nothing")
    group = parser.add_argument_group(
        "another machine", "Give --instance-type and --image, or --sm, --driver and --torch."
    )
    group.add_argument("--instance-type", "--instance", metavar="TYPE", help="SageMaker's, like ml.g4dn.xlarge")
    group.add_argument("--image", metavar="TAG", help="one of AWS's inference images")
    group.add_argument("--ami", choices=list(tables.AMIS), metavar="NAME", help="an InferenceAmiVersion")
    group.add_argument("--sm", type=_sm, help="the GPU's compute capability, like 75")
    group.add_argument("--driver", type=flags.version, metavar="VERSION", help="like 535")
    group.add_argument("--torch", type=flags.version, metavar="VERSION", help="like 2.1.0, or 2.1.0+cu118")
    group.add_argument("--triton", type=flags.version, metavar="VERSION", help="default: the one that torch pins")


def run(parsed: argparse.Namespace) -> int:
    described = _described(parsed)
    checkup = doctor.predict(described, "cuda") if described else doctor.examine(not parsed.no_run)
    failures = [*filter(None, (each.failure for each in checkup.verdicts)), *checkup.warnings]
    lines = [f"export {each.repair}" for each in checkup.verdicts if each.repair]
    lines = list(dict.fromkeys(lines + [line for failure in failures for line in failure.paste]))
    if parsed.json:
        print(json.dumps(_as_json(checkup) | {"paste": lines}, indent=2))
    else:
        report.print_stack(dataclasses.asdict(checkup.stack))
        report.print_checkup(checkup, lines)
    return 0 if checkup.verdicts[-1].works else 1


def _described(parsed: argparse.Namespace) -> Stack | None:
    if not any(getattr(parsed, name) for name in ("instance_type", "image", "ami", "sm", "driver", "torch", "triton")):
        return None
    instance = what_if.on_instance(parsed.instance_type) if parsed.instance_type else None
    sm = parsed.sm or (instance and instance.sm)
    driver = parsed.driver or tables.AMIS.get(parsed.ami) or (instance and instance.driver)
    torch = parsed.torch or (parsed.image and what_if.torch_of_image(parsed.image))
    for value, names in ((sm, "--instance-type or --sm"), (driver, "--driver or --ami"), (torch, "--image or --torch")):
        if not value:
            raise FatalError(f"The stack is not fully described. Give {names} too.")
    stack = what_if.describe_stack(int(sm or 0), str(driver), torch, parsed.triton, instance and instance.gpu)
    if parsed.image and "transformers" in parsed.image and cuda_of_tag(parsed.image) == "11.8":
        stack = dataclasses.replace(stack, other_ptxas={"/usr/local/cuda-11.8/bin/ptxas": "11.8"})
    return stack


def _as_json(checkup: doctor.Checkup) -> dict[str, Any]:
    return {
        "device": checkup.device,
        "stack": dataclasses.asdict(checkup.stack),
        "modes": [
            {
                "mode": each.mode,
                "works": each.works,
                "ran": each.ran,
                "cause": each.failure and each.failure.cause,
                "remedy": each.failure and each.failure.remedy,
                "repair": each.repair,
            }
            for each in checkup.verdicts
        ],
        "warnings": list(map(str, checkup.warnings)),
    }
