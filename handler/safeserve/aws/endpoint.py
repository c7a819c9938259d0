"""A SageMaker endpoint and all that belongs to it. Each part bears our tag, and only what bears it is ever removed."""

import functools
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from safeserve.aws.client import Location, unless_absent
from safeserve.core.errors import FatalError
from safeserve.core.log import log

_TAG, _RUN_TAG = "safeserve-deployment", "safeserve-run"
_VARIANT = "AllTraffic"
_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_POLL, _PATIENCE = 15.0, 3600.0
# In the order of removal. The model goes last, because it alone knows where the archive is.
_KINDS = {"endpoint": "Endpoint", "endpoint_config": "EndpointConfig", "model": "Model"}


class Call(NamedTuple):
    service: str
    operation: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Deployment:
    name: str
    role: str
    root: Location
    image: str
    ami: str | None
    instance_type: str
    instances: int
    most_instances: int | None
    target: float | None  # invocations a minute for each instance
    environment: dict[str, str]
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # so that a rollback spares another run's parts

    @property
    def tags(self) -> dict[str, str]:
        return {_TAG: self.name, _RUN_TAG: self.run}

    def upload(self, archive: Path) -> Call:
        extra = {"Tagging": urlencode(self.tags), "ChecksumAlgorithm": "SHA256"}
        place = archive_place(self.root, self.name)
        return Call("s3", "upload_file", {"Filename": str(archive), **place.arguments, "ExtraArgs": extra})

    def creations(self) -> list[Call]:
        name, tags = self.name, {"Tags": [{"Key": key, "Value": value} for key, value in self.tags.items()]}
        container = {
            "Image": self.image,
            "ModelDataUrl": archive_place(self.root, name).url,
            "Environment": self.environment,
        }
        variant = {
            "VariantName": _VARIANT,
            "ModelName": name,
            "InstanceType": self.instance_type,
            "InitialInstanceCount": self.instances,
            "ContainerStartupHealthCheckTimeoutInSeconds": 1500,  # longer than our own start_timeout
            **({"InferenceAmiVersion": self.ami} if self.ami else {}),
        }
        arguments: dict[str, dict[str, Any]] = {
            "create_model": {"ModelName": name, "PrimaryContainer": container, "ExecutionRoleArn": self.role},
            "create_endpoint_config": {"EndpointConfigName": name, "ProductionVariants": [variant]},
            "create_endpoint": {"EndpointName": name, "EndpointConfigName": name},
        }
        return [Call("sagemaker", operation, given | tags) for operation, given in arguments.items()]

    def scaling(self) -> list[Call]:
        if self.most_instances is None:
            return []
        tracking = {
            "TargetValue": self.target,
            "PredefinedMetricSpecification": {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"},
        }
        arguments: dict[str, dict[str, Any]] = {
            "register_scalable_target": {"MinCapacity": self.instances, "MaxCapacity": self.most_instances},
            "put_scaling_policy": {
                "PolicyName": self.name,
                "PolicyType": "TargetTrackingScaling",
                "TargetTrackingScalingPolicyConfiguration": tracking,
            },
        }
        return [
            Call("application-autoscaling", name, _scalable(self.name) | given) for name, given in arguments.items()
        ]


def archive_place(root: Location, name: str) -> Location:
    return root.join("safeserve-deployments", name, "model.tar.gz")


def make(session: Any, calls: list[Call]) -> None:
    for service, operation, arguments in calls:
        log.info("%s", operation.replace("_", " "))
        call = getattr(session.client(service), operation)
        for _ in range(4 if service == "sagemaker" else 0):  # What was just created may not be visible yet.
            if unless_absent(call, **arguments):
                break
            time.sleep(_POLL / 3)
        else:
            call(**arguments)


def check_unused(session: Any, name: str, root: Location) -> None:
    sagemaker, place = session.client("sagemaker"), archive_place(root, name)
    taken = [f"the {kind.replace('_', ' ')} {name}" for kind in _KINDS if _describe(sagemaker, kind, name)]
    if unless_absent(session.client("s3").head_object, **place.arguments):
        taken.append(place.url)
    if taken:
        raise FatalError(
            f"{taken[0]} exists already. Choose another name, or run: safeserve teardown {name} --bucket {root.url} "
            f"--region {session.region_name}"
        )


def wait_in_service(session: Any, name: str) -> None:
    found = _settled(session.client("sagemaker"), name) or {"EndpointStatus": "deleted"}
    if found["EndpointStatus"] != "InService":
        reason = found.get("FailureReason", "no reason is given").rstrip(".")
        raise FatalError(
            f"The endpoint is {found['EndpointStatus']}: {reason}. Its log is in /aws/sagemaker/Endpoints/{name}."
        )


def tear_down(session: Any, name: str, root: Location | None, tags: dict[str, str] | None = None) -> Iterator[str]:
    """Yields what it removes. It can be stopped anywhere and run again, and one refusal does not stop the rest."""
    from botocore.exceptions import ClientError

    sagemaker, wanted, ours = session.client("sagemaker"), tags or {_TAG: name}, {}
    for kind, title in _KINDS.items():
        if found := _describe(sagemaker, kind, name):
            pages = sagemaker.get_paginator("list_tags").paginate(ResourceArn=found[f"{title}Arn"])
            if _bears([tag for page in pages for tag in page["Tags"]], wanted):
                ours[kind] = found
            else:
                log.warning("the %s %s does not bear our tag, so it stays", kind.replace("_", " "), name)
    places = [Location.parse(ours["model"]["PrimaryContainer"]["ModelDataUrl"])] if "model" in ours else []
    steps: dict[str, Callable[[], object]] = {}  # each returns whether it found anything
    if "endpoint" in ours:
        steps["the autoscaling"] = functools.partial(_remove_scaling, session, name)
        steps[f"the endpoint {name}"] = functools.partial(_remove_endpoint, sagemaker, name)
    if "endpoint_config" in ours:
        steps[f"the endpoint config {name}"] = functools.partial(
            sagemaker.delete_endpoint_config, EndpointConfigName=name
        )
    for place in places + ([archive_place(root, name)] if root else []):
        steps[place.url] = functools.partial(_remove_archive, session.client("s3"), place, wanted)
    if "model" in ours:
        steps[f"the model {name}"] = functools.partial(sagemaker.delete_model, ModelName=name)
    refused = []
    for what, step in steps.items():
        try:
            if step():
                yield what
        except ClientError as error:
            refused.append(f"{what} ({error})")
    if refused:
        raise FatalError(f"AWS refused to remove {'; '.join(refused)}.")


def _bears(tags: list[dict[str, str]], wanted: dict[str, str]) -> bool:
    return wanted.items() <= {tag["Key"]: tag["Value"] for tag in tags}.items()


def _remove_scaling(session: Any, name: str) -> bool:
    scaling, target = session.client("application-autoscaling"), _scalable(name)
    listed = scaling.describe_scalable_targets(ServiceNamespace="sagemaker", ResourceIds=[target["ResourceId"]])
    if listed["ScalableTargets"]:
        unless_absent(scaling.delete_scaling_policy, PolicyName=name, **target)
        scaling.deregister_scalable_target(**target)
    return bool(listed["ScalableTargets"])


def _remove_endpoint(sagemaker: Any, name: str) -> bool:
    if _settled(sagemaker, name):  # SageMaker refuses to delete one that is still being created.
        sagemaker.delete_endpoint(EndpointName=name)
        _settled(sagemaker, name)
    return True


def _remove_archive(s3: Any, place: Location, wanted: dict[str, str]) -> bool:
    tagged = unless_absent(s3.get_object_tagging, **place.arguments)
    if not tagged or not _bears(tagged["TagSet"], wanted):
        return False
    version = tagged.get("VersionId") or "null"  # In a versioned bucket, only deleting the version frees the bytes.
    s3.delete_object(**place.arguments, **({} if version == "null" else {"VersionId": version}))
    return True


def _scalable(name: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{_VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def _describe(sagemaker: Any, kind: str, name: str) -> Any:
    return unless_absent(getattr(sagemaker, f"describe_{kind}"), **{f"{_KINDS[kind]}Name": name})


def _settled(sagemaker: Any, name: str) -> Any:
    started = time.monotonic()
    while (found := _describe(sagemaker, "endpoint", name)) and (status := found["EndpointStatus"]) in _BUSY:
        if (waited := time.monotonic() - started) > _PATIENCE:
            raise FatalError(f"The endpoint {name} is still {status} after an hour.")
        log.info("the endpoint is %s (%.0f s)", status, waited)
        time.sleep(_POLL)
    return found
