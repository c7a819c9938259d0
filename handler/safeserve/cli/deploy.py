"""Check, package and upload a model, then create or update a SageMaker endpoint for it, and load-test that."""

import argparse
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from safeserve.archives import registry
from safeserve.archives.source import name_of, open_model
from safeserve.archives.writer import TAR
from safeserve.aws import client, images, removal, update
from safeserve.aws.client import AwsCall, Location
from safeserve.aws.deployment import Deployment, Instances
from safeserve.checkpoint.folder import Checkpoint
from safeserve.cli import check, deploy_plan, flags, loadtest, package, rollout
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import Settings, layered
from safeserve.ipc.messages import ModelSpec
from safeserve.service import hooks

_CANARY_SECONDS, _MOST_ALARMS = 300, 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL --role ARN --bucket s3://BUCKET [options]\n"
        "       %(prog)s MODEL --name NAME --update [options]\n"
        "       %(prog)s --name NAME --rollback"
    )
    parser.add_argument("model", metavar="MODEL", nargs="?", help=flags.MODEL_HELP)
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")
    deploy_plan.add_arguments(parser)
    add = parser.add_argument_group("an endpoint that exists").add_argument
    add("--update", action="store_true", help="move it to this model, by a canary that rolls back on errors")
    add("--alarm", action="append", default=[], metavar="NAME", help="a CloudWatch alarm that also rolls it back")
    add(
        "--canary-seconds",
        type=flags.count,
        metavar="N",
        help=f"how long alarms are watched (default: {_CANARY_SECONDS})",
    )
    add("--reset-settings", action="store_true", help="keep none of the live version's settings")
    add("--rollback", action="store_true", help="move it back to the version before the last update")
    loadtest.add_load(parser)
    flags.add_settings(parser, flags.STORED)


def run(parsed: argparse.Namespace) -> int:
    _check_flags(parsed)
    with client.session(parsed.region) as session, contextlib.ExitStack() as files:
        if parsed.rollback:
            rollout.roll_back(session, parsed.name, parsed.dry_run)
            return 0
        name = deploy_plan.endpoint_name(parsed.name, name_of(parsed.model))
        live = update.find_live(session, name) if parsed.update else None
        # Autoscaling is suspended during an update, so a fleet that has grown must not start again from its least.
        keep_count = not parsed.instance_count or bool(live and removal.autoscales(session, name))
        parsed = deploy_plan.inherit(parsed, live) if live else parsed
        address, target = _first_archive(session, parsed.model) if parsed.multi_model else (parsed.model, {})
        checkpoint = files.enter_context(open_model(address, flags.given(parsed))).checkpoint
        chosen = checkpoint.chosen({}, flags.given(parsed))
        if live and not parsed.multi_model and not parsed.reset_settings:
            chosen = layered(
                deploy_plan.kept_settings(update.stored_settings(session, live), live, checkpoint, chosen), chosen
            )
        chosen = deploy_plan.default_settings(parsed, chosen) | chosen
        trial = rollout.SmokeTest(*_read_bodies(parsed, checkpoint, chosen), target)
        plan = deploy_plan.plan(session, parsed, name, checkpoint, chosen, live)
        archive = files.enter_context(scratch_folder("package")) / "model.tar.gz"
        seconds = parsed.canary_seconds or _CANARY_SECONDS
        calls = plan.version_calls(archive)
        calls += update.update_calls(plan, live, parsed.alarm, seconds, keep_count) if live else [plan.endpoint_call()]
        if parsed.dry_run:
            _print_plan(plan, calls, parsed)
            return 0
        rollout.check_account(session, plan, live, parsed.alarm)
        _prepare(checkpoint, chosen, plan, archive)
        rollout.check_account(session, plan, live, parsed.alarm)  # Minutes may have passed.
        if live:
            rollout.replace(session, plan, live, calls, trial, parsed)
        else:
            rollout.create(session, plan, calls, trial, parsed)
    where = f"on {plan.hosting.type}" if isinstance(plan.hosting, Instances) else "without instances"
    if live:
        print(f"To go back to the version before, run: safeserve deploy --name {name} --rollback")
    print(f"{name} is in service {where}, and costs money until you run:")
    print(f"  safeserve teardown {name} --region {session.region_name}")
    return 0


def _check_flags(parsed: argparse.Namespace) -> None:
    if parsed.rollback:
        plain = argparse.ArgumentParser()
        add_arguments(plain)
        given = {name for name, value in vars(plain.parse_args([])).items() if getattr(parsed, name) != value}
        if not parsed.name or given - {"rollback", "name", "region", "dry_run"}:
            raise FatalError("--rollback needs --name, and takes only --region and --dry-run besides.")
    elif not parsed.model:
        raise FatalError("Name the MODEL to deploy.")
    if (parsed.alarm or parsed.canary_seconds or parsed.reset_settings) and not parsed.update:
        raise FatalError("--alarm, --canary-seconds and --reset-settings are for --update.")
    if len(parsed.alarm) > _MOST_ALARMS or not 120 <= (parsed.canary_seconds or _CANARY_SECONDS) <= 3600:
        raise FatalError(f"An update takes up to {_MOST_ALARMS} alarms, and --canary-seconds from 120 to 3600.")


def _first_archive(session: Any, prefix: str) -> tuple[str, dict[str, str]]:
    """The one that stands for a multi-model endpoint's models in the checks."""
    if not prefix.startswith("s3://"):
        raise FatalError(
            "With --multi-model, MODEL is the S3 prefix that holds the archives, as in s3://BUCKET/models."
        )
    root = Location.parse(prefix)
    for each in registry.archives(session.client("s3"), root):
        if each.place.key.endswith(TAR):
            return each.place.url, {"TargetModel": each.place.key.removeprefix(root.key).lstrip("/")}
    raise FatalError(f"There is no .tar.gz below {root.url}. Add one with `safeserve push`.")


def _read_bodies(parsed: argparse.Namespace, checkpoint: Checkpoint, chosen: dict[str, Any]) -> tuple[list[bytes], str]:
    theirs = hooks.find_hooks(checkpoint.code)
    if theirs and "input_fn" in hooks.defined_in(theirs) and not parsed.body:
        raise FatalError(f"{theirs} has an input_fn, so the load test needs a body that it takes. Give --body FILE.")
    return loadtest.read_bodies(parsed, chosen.get("task", checkpoint.task))


def _print_plan(plan: Deployment, calls: list[AwsCall], parsed: argparse.Namespace) -> None:
    def shown(calls: list[AwsCall]) -> list[str]:
        return [f"{call.service} {call.operation} {json.dumps(call.arguments, indent=2)}" for call in calls]

    steps = [
        f"check that {parsed.model} loads and answers here",
        *shown(calls),
        "wait until the endpoint is in service",
        *shown(plan.scaling_calls()),
        f"load-test it with {parsed.clients} clients for {parsed.seconds or 10:g} s",
    ]
    for number, step in enumerate(steps, 1):
        print(f"{number}. {step}")
    print("Nothing was changed. In a real run, a step that fails undoes all of this.")


def _prepare(checkpoint: Checkpoint, chosen: dict[str, Any], plan: Deployment, archive: Path) -> None:
    log.info("checking that the model loads and answers here")
    # What compiles, and on which device, is for the endpoint's own machine to find out.
    here = dataclasses.replace(Settings(**chosen), compile=("eager",), device="cpu", precision="auto")
    check.climb(ModelSpec(checkpoint.root, here))
    if not plan.multi_model:
        log.info("packing it")
        tokenizer = package.write(checkpoint, archive, plan.name, checkpoint.version, chosen, compiled=False)
        if package.records_answers(checkpoint, served := Settings(**chosen)):  # The plan has counted on those.
            images.check_loads(checkpoint.under(served), plan.image, tokenizer is not None, tokenizer)
