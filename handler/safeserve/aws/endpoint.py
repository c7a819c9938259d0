"""Reads a SageMaker endpoint's parts, makes calls that change them, and waits for the endpoint."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from safeserve.aws import client
from safeserve.aws.client import AwsCall, Location, unless_absent
from safeserve.aws.deployment import archive_place
from safeserve.core.errors import FatalError
from safeserve.core.log import log

BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_TITLES = {"endpoint": "Endpoint", "endpoint_config": "EndpointConfig", "model": "Model"}
_POLL = 15.0
_PATIENCE = 9 * 3600.0  # SageMaker gives an update 8 hours at most.
_FAILED_POLLS = 40  # in a row, which is 10 minutes without a network


class Described(NamedTuple):
    described: dict[str, Any]
    tags: dict[str, str]

    def bears(self, wanted: dict[str, str]) -> bool:
        return wanted.items() <= self.tags.items()


def describe(sagemaker: Any, kind: str, name: str) -> Any:
    return unless_absent(getattr(sagemaker, f"describe_{kind}"), **{f"{_TITLES[kind]}Name": name})


def find(sagemaker: Any, kind: str, name: str) -> Described | None:
    if not (found := describe(sagemaker, kind, name)):
        return None
    pages = sagemaker.get_paginator("list_tags").paginate(ResourceArn=found[f"{_TITLES[kind]}Arn"])
    return Described(found, {tag["Key"]: tag["Value"] for page in pages for tag in page["Tags"]})


def taken(session: Any, version: str, root: Location | None, kinds: tuple[str, ...] = tuple(_TITLES)) -> str | None:
    """The first part that is in a new version's way."""
    sagemaker = session.client("sagemaker")
    for kind in kinds:
        if describe(sagemaker, kind, version):
            return f"the {kind.replace('_', ' ')} {version}"
    if root and unless_absent(session.client("s3").head_object, **archive_place(root, version).arguments):
        return archive_place(root, version).url
    return None


def make(session: Any, calls: list[AwsCall]) -> None:
    for service, operation, arguments in calls:
        log.info("%s", operation.replace("_", " "))
        call = getattr(session.client(service), operation)
        for _ in range(0 if service == "s3" else 4):  # What was just created may not be visible yet.
            if unless_absent(call, **arguments):
                break
            time.sleep(_POLL / 3)
        else:
            call(**arguments)


def wait(sagemaker: Any, name: str, meanwhile: Callable[[], object] = int, before: Any = None) -> Any:
    """The endpoint once nothing is under way, or None if it is gone.

    Just after a change, AWS may still describe it as it was `before`, and that must not pass for the outcome.
    """
    started, misses = time.monotonic(), 0
    while (waited := time.monotonic() - started) < _PATIENCE:
        try:
            found = describe(sagemaker, "endpoint", name)
        except client.errors() as error:
            if not client.may_pass(error) or (misses := misses + 1) > _FAILED_POLLS:
                raise
            log.warning("AWS did not answer, and is asked again: %s", error)
        else:
            if found and found["EndpointStatus"] in BUSY:
                misses = 0
                log.info("the endpoint is %s (%.0f s)", found["EndpointStatus"], waited)
                meanwhile()
            elif not found or not before or found["LastModifiedTime"] != before["LastModifiedTime"]:
                return found
            elif (misses := misses + 1) > _FAILED_POLLS:
                raise FatalError(f"SageMaker took the change to {name}, and shows no sign of it.")
        time.sleep(_POLL)
    raise FatalError(f"The endpoint {name} is still busy after {_PATIENCE / 3600:g} hours.")


def require_in_service(found: Any, name: str) -> None:
    if (status := found["EndpointStatus"] if found else "deleted") != "InService":
        raise FatalError(f"The endpoint is {status}: {why(found or {}, name)}")


def why(found: dict[str, Any], name: str) -> str:
    reason = found.get("FailureReason", "no reason is given").rstrip(".")
    return f"{reason}. Its log is in /aws/sagemaker/Endpoints/{name}."
