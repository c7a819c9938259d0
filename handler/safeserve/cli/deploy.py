"""Check, package and upload a model, create a SageMaker endpoint for it, and load-test that."""

import argparse
import dataclasses
import json
import re
import signal
import tempfile
from pathlib import Path
from typing import Any

from safeserve.archives.source import open_model
from safeserve.archives.writer import write_archive
from safeserve.aws import client, endpoint, images
from safeserve.cli import check, flags, loadtest
from safeserve.cli import load_generator as load
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.service import hooks

_FIRST_ANSWER_TRIES = 10  # A stock image is healthy before its model has loaded.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --role ARN --bucket s3://BUCKET [options]"
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--name", help="the name of the endpoint, its config and its model (default: MODEL's)")
    parser.add_argument("--role", required=True, metavar="ARN", help="the execution role; it must read the bucket")
    parser.add_argument("--bucket", required=True, metavar="s3://BUCKET[/PREFIX]", help="in the endpoint's region")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")
    parser.add_argument("--image", help="default: AWS's Hugging Face 2.1.0 image")
    parser.add_argument(
        "--cuda", type=flags.version, metavar="VERSION", help="the image's CUDA version, if its tag does not say"
    )
    parser.add_argument("--ami", metavar="NAME", help="an InferenceAmiVersion (default: one that suits the image)")
    parser.add_argument("--instance-type", default="ml.m5.xlarge", metavar="TYPE", help="default: ml.m5.xlarge")
    parser.add_argument("--instance-count", type=flags.count, default=1, metavar="N", help="default: 1")
    parser.add_argument("--max-instances", type=flags.count, metavar="N", help="autoscale up to this many")
    parser.add_argument(
        "--target-invocations",
        type=flags.amount,
        metavar="N",
        help="the invocations a minute that autoscaling aims at, for each instance",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and call nothing")
    loadtest.add_load(parser)
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    with (
        open_model(parsed.model, flags.given(parsed)) as source,
        client.session(parsed.region) as session,
        tempfile.TemporaryDirectory() as home,
    ):
        chosen = source.checkpoint.chosen({}, flags.given(parsed))
        bodies = loadtest.read_bodies(parsed, chosen.get("task", source.checkpoint.task))
        plan = _plan(parsed, source.name, session.region_name, chosen)
        archive, theirs = Path(home, "model.tar.gz"), hooks.find_hooks(source.checkpoint.code)
        if theirs and "input_fn" in hooks.defined_in(theirs) and not parsed.body:
            raise FatalError(
                f"{theirs} has an input_fn, so the load test needs a body that it takes. Give --body FILE."
            )
        if parsed.dry_run:
            _print_plan(plan, parsed)
            return 0
        endpoint.check_unused(session, plan.name, plan.root)
        log.info("checking that %s loads and answers here", parsed.model)
        # What compiles, and on which device, is for the endpoint's own machine to find out.
        here = dataclasses.replace(Settings(**chosen), compile=("eager",), device="cpu", precision="auto")
        check.climb(ModelSpec(source.checkpoint.root, here))
        log.info("packing it")
        write_archive(source.checkpoint, archive, plan.name, source.checkpoint.version, chosen)
        endpoint.check_unused(session, plan.name, plan.root)  # Minutes may have passed.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, signal.default_int_handler)
        try:
            endpoint.make(session, [plan.upload(archive), *plan.creations()])
            endpoint.wait_in_service(session, plan.name)
            endpoint.make(session, plan.scaling())
            _try_out(session, plan.name, parsed, *bodies)
        except BaseException as error:
            _undo(session, plan, error)
            raise
    print(f"{plan.name} is in service on {plan.instances} {plan.instance_type}, and costs money until you run:")
    print(f"  safeserve teardown {plan.name} --region {session.region_name}")
    return 0


def _plan(parsed: argparse.Namespace, name: str, region: str | None, chosen: dict[str, Any]) -> endpoint.Deployment:
    name = parsed.name or re.sub(r"[^A-Za-z0-9]+", "-", name)[:63].strip("-")
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", name):
        raise FatalError(f"--name must be up to 63 letters, digits and inner hyphens; got {name!r}.")
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", parsed.role):
        raise FatalError(f"--role must be like arn:aws:iam::123456789012:role/NAME; got {parsed.role!r}.")
    if not re.fullmatch(r"ml\.[\w-]+\.\w+", parsed.instance_type):
        raise FatalError(f"--instance-type must be like ml.g4dn.xlarge; got {parsed.instance_type!r}.")
    if (parsed.max_instances is None) != (parsed.target_invocations is None):
        raise FatalError("Autoscaling needs both --max-instances and --target-invocations.")
    if (parsed.max_instances or parsed.instance_count) < parsed.instance_count:
        raise FatalError("--max-instances must not be below --instance-count.")
    gpu = images.has_gpu(parsed.instance_type)
    image = parsed.image or images.stock_image(region, gpu)
    # Left alone, the stock images start a worker for each GPU, which is right, or else for each core.
    workers = chosen.get("workers") or (None if gpu and not chosen.get("model_parallel") else 1)
    return endpoint.Deployment(
        name,
        parsed.role,
        client.Location.parse(parsed.bucket),
        image,
        parsed.ami or images.choose_ami(parsed.instance_type, image, parsed.cuda),
        parsed.instance_type,
        parsed.instance_count,
        parsed.max_instances,
        parsed.target_invocations,
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": str(workers)} if workers else {})
        | ({"SAFESERVE_TRUST_REMOTE_CODE": "true"} if chosen.get("trust_remote_code") else {}),
    )


def _print_plan(plan: endpoint.Deployment, parsed: argparse.Namespace) -> None:
    def shown(calls: list[endpoint.Call]) -> list[str]:
        return [f"{call.service} {call.operation} {json.dumps(call.arguments, indent=2)}" for call in calls]

    steps = [
        f"check that {parsed.model} loads and answers here, and package it",
        *shown([plan.upload(Path("model.tar.gz")), *plan.creations()]),
        "wait until the endpoint is in service",
        *shown(plan.scaling()),
        f"load-test it with {parsed.clients} clients for {parsed.seconds or 10:g} s",
    ]
    for number, step in enumerate(steps, 1):
        print(f"{number}. {step}")
    print("Nothing was created. In a real run, a step that fails removes all of this.")


def _try_out(session: Any, name: str, parsed: argparse.Namespace, bodies: list[bytes], content_type: str) -> None:
    runtime = session.client("sagemaker-runtime")
    for tries_left in reversed(range(_FIRST_ANSWER_TRIES)):
        log.info("waiting for a first answer")
        try:
            runtime.invoke_endpoint(EndpointName=name, Body=bodies[0], ContentType=content_type)["Body"].read()
            break
        except Exception as error:
            if not tries_left or not re.search("timed out|timeout", str(error), re.IGNORECASE):
                raise
    log.info("load-testing")
    send = load.to_endpoint(session, name, parsed.clients, content_type)
    loadtest.judge(load.run(send, bodies, parsed.clients, parsed.seconds or 10), parsed)


def _undo(session: Any, plan: endpoint.Deployment, cause: BaseException) -> None:
    log.error("the deploy failed, so what it created is being removed: %s", str(cause) or "it was interrupted")
    try:
        for removed in endpoint.tear_down(session, plan.name, plan.root, plan.tags):
            log.info("removed %s", removed)
    except (Exception, KeyboardInterrupt) as error:
        again = f"safeserve teardown {plan.name} --bucket {plan.root.url} --region {session.region_name}"
        log.error("not everything is removed (%s). Run: %s", str(error) or "interrupted", again)
