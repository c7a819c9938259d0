"""The flags of `deploy`, and the deployment that they describe. Whatever is known not to work is refused here."""

import argparse
import re
from typing import Any

from safeserve.aws import images, instances, removal
from safeserve.aws.client import Location
from safeserve.aws.deployment import KEY_TAG, RUN_TAG, Deployment, Instances, Serverless
from safeserve.aws.update import Live
from safeserve.checkpoint.folder import Checkpoint
from safeserve.cli import flags, package
from safeserve.core import modes, settings
from safeserve.core.errors import FatalError
from safeserve.core.log import log

_TYPE = "ml.m5.xlarge"
# SageMaker gives up on a call after 60 s, and on a stream after 8 minutes. Our 504 has to come first.
_TIMEOUTS = {"request_timeout": 55.0, "stream_timeout": 470.0}
_SERVERLESS_BYTES, _SERVERLESS_DISK = 4 * 2**20, 5e9
# It has 3 minutes to start, and is frozen between calls, so it could never finish compiling.
_SERVERLESS = {
    "start_timeout": 170.0,
    "max_body_bytes": _SERVERLESS_BYTES,
    "max_reply_bytes": _SERVERLESS_BYTES,
    "compile": (modes.NATIVE, modes.EAGER),
}
_WORKERS, _TRUST = "SAGEMAKER_MODEL_SERVER_WORKERS", "SAFESERVE_TRUST_REMOTE_CODE"
_NOT_SERVERLESS = (
    *("instance_type", "instance_count", "max_instances", "target_invocations", "ami", "cuda", "multi_model"),
    *("subnets", "security_groups", "network_isolation", "alarm", "canary_seconds"),
)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("must be KEY=VALUE")
    return key, value


def _ids(text: str) -> list[str]:
    return text.replace(",", " ").split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the endpoint's name (default: MODEL's)")
    parser.add_argument("--role", metavar="ARN", help="the execution role")
    parser.add_argument("--bucket", metavar="s3://BUCKET[/PREFIX]", help="for the archive, in the endpoint's region")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")
    stock = " or ".join(images.STOCK)
    parser.add_argument(
        "--image", help=f"an address, or {stock} for AWS's Hugging Face image (default: {images.DEFAULT})"
    )

    add = parser.add_argument_group("instances").add_argument
    add("--instance-type", metavar="TYPE", help=f"default: {_TYPE}")
    add("--instance-count", type=flags.count, metavar="N", help="default: 1")
    add("--max-instances", type=flags.count, metavar="N", help="autoscale up to this many")
    add("--target-invocations", type=flags.amount, metavar="N", help="autoscaling's aim, a minute for each instance")
    add("--cuda", type=flags.version, metavar="VERSION", help="the image's CUDA version, if its tag does not say")
    add("--ami", metavar="NAME", help="an InferenceAmiVersion (default: one that suits the image and the instance)")
    add("--multi-model", action="store_true", help="MODEL is an S3 prefix, and each .tar.gz below it is served")

    add = parser.add_argument_group("serverless").add_argument
    add("--serverless", action="store_true", help="pay for each request, and for no instance")
    add("--memory-mb", type=int, choices=range(1024, 6145, 1024), metavar="N", help="1024 to 6144 (default: 3072)")
    add("--max-concurrency", type=flags.count, metavar="N", help="up to 200 (default: 5)")

    add = parser.add_argument_group("your account's rules").add_argument
    add("--subnets", type=_ids, metavar="ID,ID", help="run in this VPC")
    add("--security-groups", type=_ids, metavar="ID,ID", help="with --subnets")
    add("--network-isolation", action="store_true", help="the container can call nothing")
    add("--kms-key", metavar="KEY", help="encrypts the archive, and the volume of an instance that has one")
    add("--tag", type=_pair, action="append", default=[], metavar="KEY=VALUE", help="for the SageMaker resources")
    add("--env", type=_pair, action="append", default=[], metavar="KEY=VALUE", help="a variable for the container")


def endpoint_name(given: str | None, models_name: str) -> str:
    name = given or re.sub(r"[^A-Za-z0-9]+", "-", models_name)[:63].strip("-")
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", name):
        raise FatalError(f"--name must be up to 63 letters, digits and inner hyphens; got {name!r}.")
    return name


def inherit(parsed: argparse.Namespace, live: Live) -> argparse.Namespace:
    """An update keeps whatever its flags do not change."""
    model, variant = live.model.described, live.variant
    container, vpc = model["PrimaryContainer"], model.get("VpcConfig") or {}
    serverless, root = variant.get("ServerlessConfig", {}), removal.root_of(live.model)
    if (parsed.serverless and not serverless) or parsed.multi_model != (container.get("Mode") == "MultiModel"):
        raise FatalError(f"An update cannot change whether {live.name} is serverless or multi-model. Use a new name.")
    gpu = instances.has_gpu(parsed.instance_type or variant.get("InstanceType", ""))
    same_host = not parsed.image and parsed.instance_type in (None, variant.get("InstanceType"))
    kept = {
        "role": model["ExecutionRoleArn"],
        "bucket": root and root.url,
        "image": images.for_instance(container["Image"], gpu),
        "instance_type": variant.get("InstanceType"),
        "instance_count": variant.get("InitialInstanceCount"),
        "ami": variant.get("InferenceAmiVersion") if same_host else None,
        "serverless": bool(serverless),
        "memory_mb": serverless.get("MemorySizeInMB"),
        "max_concurrency": serverless.get("MaxConcurrency"),
        "subnets": vpc.get("Subnets"),
        "security_groups": vpc.get("SecurityGroupIds"),
        "network_isolation": model.get("EnableNetworkIsolation", False),
        "kms_key": live.config.tags.get(KEY_TAG),
    }
    merged = {name: getattr(parsed, name) or value for name, value in kept.items()}
    tags = [(key, value) for key, value in live.config.tags.items() if not key.startswith(("safeserve-", "aws:"))]
    variables = dict(container.get("Environment", {}))
    if parsed.reset_settings:
        variables = {name: value for name, value in variables.items() if not name.startswith(("SAFESERVE_", _WORKERS))}
    # Ours follow from the settings. Trust was given to one model's code, and not the next's.
    if not parsed.multi_model:
        variables.pop(_TRUST, None)
        if parsed.workers or variables.get(_WORKERS) == "1":
            variables.pop(_WORKERS, None)
    return argparse.Namespace(
        **vars(parsed) | merged | {"tag": tags + parsed.tag, "env": [*variables.items(), *parsed.env]}
    )


def kept_settings(stored: dict[str, Any], live: Live, model: Checkpoint, chosen: dict[str, Any]) -> dict[str, Any]:
    """The live version's, but for those that the command or the new model gives, and those that `deploy` had added."""
    hosting = argparse.Namespace(
        instance_type=live.variant.get("InstanceType"), serverless="ServerlessConfig" in live.variant
    )
    added = default_settings(hosting, {})
    kept = {name: value for name, value in stored.items() if name not in chosen and (name, value) not in added.items()}
    kept |= {name: stored[name] for name in ("parameters", "prompts") if name in stored}  # They are overridden singly.
    try:
        fitted = model.under(settings.Settings(**settings.layered(kept, chosen))).calibration
    except FatalError as error:
        raise FatalError(f"{error} The live version's settings count too, unless you add --reset-settings.") from None
    if fitted and fitted.threshold is not None:  # The setting would outrank it.
        kept.pop("threshold", None)
    if kept:
        log.info("these settings are kept: %s", ", ".join(f"{name}={value}" for name, value in kept.items()))
    return kept


def default_settings(parsed: argparse.Namespace, chosen: dict[str, Any]) -> dict[str, Any]:
    """Those that SageMaker's limits call for. The user's own outrank them."""
    timeouts = {} if "request_timeout" in chosen else _TIMEOUTS
    # Otherwise a driver that does not load would leave the model on the CPU, and the endpoint healthy.
    device = {"device": "cuda"} if instances.has_gpu(parsed.instance_type or _TYPE) else {}
    return timeouts | device | (_SERVERLESS if parsed.serverless else {})


def plan(
    session: Any, parsed: argparse.Namespace, name: str, model: Checkpoint, chosen: dict[str, Any], live: Live | None
) -> Deployment:
    _check_flags(parsed)
    gpu = instances.has_gpu(parsed.instance_type or _TYPE)
    image = images.choose(parsed.image, session.region_name, gpu)
    if parsed.multi_model and (gpu or images.is_stock(image)):
        raise FatalError("--multi-model needs safeserve's own image as --image, and an instance without a GPU.")
    if not gpu and chosen.get("device") == "cuda":
        raise FatalError("The model's device is set to cuda, and the endpoint would have no GPU. Add --device auto.")
    if parsed.serverless:
        images.check_architecture("A serverless endpoint", "x86", image)
    served = settings.Settings(**chosen)
    images.check_loads(model.under(served), image, not parsed.multi_model and package.records_answers(model, served))
    weights = sum(path.stat().st_size for path in model.weights.files)
    return Deployment(
        name=name,
        version=live.unused_versions[0] if live else name,
        previous=live.config.tags[RUN_TAG] if live else None,
        role=parsed.role,
        root=Location.parse(parsed.model if parsed.multi_model else parsed.bucket),
        image=image,
        hosting=_serverless(parsed, weights, chosen) if parsed.serverless else _instances(parsed, image),
        environment=_environment(parsed, chosen, gpu),
        start_seconds=served.start_timeout,
        weights=weights,
        multi_model=parsed.multi_model,
        vpc={"Subnets": parsed.subnets, "SecurityGroupIds": parsed.security_groups} if parsed.subnets else None,
        isolated=parsed.network_isolation,
        kms_key=parsed.kms_key,
        users_tags=dict(parsed.tag),
    )


def _check_flags(parsed: argparse.Namespace) -> None:
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", parsed.role or ""):
        raise FatalError(f"--role must be like arn:aws:iam::123456789012:role/NAME; got {parsed.role!r}.")
    if bool(parsed.bucket) == parsed.multi_model:
        raise FatalError("--multi-model uploads nothing. Leave --bucket out." if parsed.bucket else "Give --bucket.")
    if bool(parsed.subnets) != bool(parsed.security_groups):
        raise FatalError("A VPC needs both --subnets and --security-groups.")
    if reserved := [key for key, _ in parsed.tag if key.startswith("safeserve-")]:
        raise FatalError(f"The tag {reserved[0]} starts as safeserve's own do. Choose another.")
    unfit = _NOT_SERVERLESS if parsed.serverless else ("memory_mb", "max_concurrency")
    if given := [f"--{name.replace('_', '-')}" for name in unfit if getattr(parsed, name)]:
        raise FatalError(f"{given[0]} is {'not' if parsed.serverless else 'only'} for a serverless endpoint.")


def _environment(parsed: argparse.Namespace, chosen: dict[str, Any], gpu: bool) -> dict[str, str]:
    if parsed.multi_model:  # Each archive has settings of its own, and these apply to all.
        return (
            settings.to_environ(default_settings(parsed, {}))
            | dict(parsed.env)
            | settings.to_environ(flags.given(parsed))
        )
    # Left alone, the stock images start a worker for each GPU, which is right, or else for each core.
    spread = chosen.get("model_parallel") or chosen.get("num_shard", 1) > 1
    workers = chosen.get("workers") or (None if gpu and not spread else 1)
    own = {_WORKERS: workers and str(workers), _TRUST: "true" if chosen.get("trust_remote_code") else None}
    return {name: value for name, value in own.items() if value} | dict(parsed.env)


def _instances(parsed: argparse.Namespace, image: str) -> Instances:
    kind, count, most = parsed.instance_type or _TYPE, parsed.instance_count or 1, parsed.max_instances
    instances.check_type(kind, image)
    if (most is None) != (parsed.target_invocations is None):
        raise FatalError("Autoscaling needs both --max-instances and --target-invocations.")
    if (most or count) < count:
        raise FatalError("--max-instances must not be below --instance-count.")
    if most and re.match(r"ml\.t\d", kind):
        raise FatalError(f"SageMaker does not autoscale burstable instances such as {kind}.")
    return Instances(
        kind, count, instances.choose_ami(kind, image, parsed.cuda, parsed.ami), most, parsed.target_invocations
    )


def _serverless(parsed: argparse.Namespace, weights: int, chosen: dict[str, Any]) -> Serverless:
    hosting = Serverless(parsed.memory_mb or 3072, parsed.max_concurrency or 5)
    if hosting.concurrency > 200:
        raise FatalError("--max-concurrency must be from 1 to 200.")
    if chosen.get("workers", 1) > 1:
        raise FatalError("A serverless endpoint runs one worker. Leave workers unset.")
    if 1.5 * weights > (limit := min(hosting.megabytes * 2**20, _SERVERLESS_DISK)):
        raise FatalError(
            f"Loading weights of {weights / 1e6:,.0f} MB takes half as much again, and the endpoint would have "
            f"{limit / 1e6:,.0f} MB. Raise --memory-mb, or use an instance."
        )
    return hosting
