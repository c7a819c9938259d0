"""Moves a live endpoint to a new version, or back to the one before."""

import contextlib
import tarfile
from collections.abc import Callable
from typing import Any, NamedTuple

from safeserve.aws import client, endpoint, removal
from safeserve.aws.client import AwsCall
from safeserve.aws.deployment import PREVIOUS_TAG, RUN_TAG, TAG, Deployment, Serverless, alarm_name, version_names
from safeserve.aws.endpoint import Described
from safeserve.core import settings
from safeserve.core.errors import FatalError
from safeserve.core.log import log


class RolledBack(FatalError):
    """SageMaker has ended the change, and the endpoint is as it was."""


class Live(NamedTuple):
    """An endpoint of ours that is in service."""

    name: str
    endpoint: dict[str, Any]
    config: Described
    model: Described
    previous: Described | None  # the config of the version that this one replaced, while that is kept

    @property
    def version(self) -> str:
        return self.endpoint["EndpointConfigName"]

    @property
    def variant(self) -> dict[str, Any]:
        return self.config.described["ProductionVariants"][0]

    @property
    def unused_versions(self) -> list[str]:
        used = (self.version, self.previous and self.previous.described["EndpointConfigName"])
        return [each for each in version_names(self.name) if each not in used]


def find_live(session: Any, name: str) -> Live:
    sagemaker, ours = session.client("sagemaker"), {TAG: name}
    if not (found := endpoint.find(sagemaker, "endpoint", name)):
        raise FatalError(f"There is no endpoint {name} in {session.region_name}. Give its --name, or deploy it first.")
    if (status := found.described["EndpointStatus"]) != "InService":
        raise FatalError(f"The endpoint {name} is {status}, and only one that is in service can be changed.")
    version = found.described["EndpointConfigName"]
    config, model = (endpoint.find(sagemaker, kind, version) for kind in ("endpoint_config", "model"))
    if not config or not model or not all(each.bears(ours) for each in (found, config, model)):
        raise FatalError(f"The endpoint {name} or its config was not made by `safeserve deploy`, so it is left alone.")
    others = (endpoint.find(sagemaker, "endpoint_config", each) for each in version_names(name) if each != version)
    replaced = ours | {RUN_TAG: config.tags.get(PREVIOUS_TAG, "")}
    previous = next((each for each in others if each and each.bears(replaced)), None)
    return Live(name, found.described, config, model, previous)


def check_alarms(session: Any, names: list[str]) -> None:
    kinds = ["MetricAlarm", "CompositeAlarm"]
    found = session.client("cloudwatch").describe_alarms(AlarmNames=names, AlarmTypes=kinds) if names else {}
    states = {each["AlarmName"]: each["StateValue"] for kind in kinds for each in found.get(f"{kind}s", [])}
    for name in names:
        if states.get(name, "ALARM") == "ALARM":
            problem = "is firing, and would end the update at once" if name in states else "does not exist"
            raise FatalError(f"The alarm {name} {problem}.")


def stored_settings(session: Any, live: Live) -> dict[str, Any]:
    """Those in the live version's archive, which is read only as far as they lie."""
    place = client.Location.parse(live.model.described["PrimaryContainer"]["ModelDataUrl"])
    if found := client.unless_absent(session.client("s3").get_object, **place.arguments):
        with (
            contextlib.suppress(tarfile.TarError),
            contextlib.closing(found["Body"]) as body,
            tarfile.open(fileobj=body, mode="r|gz") as archive,
        ):
            for member in archive:
                if member.name == settings.FILE_NAME and (content := archive.extractfile(member)):
                    return settings.from_file(content.read(), place.url)
    raise FatalError(
        f"The live version's settings cannot be read from {place.url}, and an update would lose them. To go on without "
        "them, add --reset-settings."
    )


def update_calls(plan: Deployment, live: Live, alarms: list[str], seconds: int, keep_count: bool) -> list[AwsCall]:
    """The last one starts the update. `seconds` is how long the alarms are watched at each step."""
    change: dict[str, Any] = {"EndpointName": plan.name, "EndpointConfigName": plan.version}
    if isinstance(plan.hosting, Serverless):  # SageMaker has no canary for these.
        return [AwsCall("sagemaker", "update_endpoint", change)]
    count = live.endpoint["ProductionVariants"][0]["DesiredInstanceCount"] if keep_count else plan.hosting.number
    routing: dict[str, Any] = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": seconds}
    if count > 1:  # A canary may be half of the instances at most.
        routing |= {"Type": "CANARY", "CanarySize": {"Type": "INSTANCE_COUNT", "Value": max(1, count // 4)}}
    change["RetainAllVariantProperties"] = keep_count
    change["DeploymentConfig"] = {
        "BlueGreenUpdatePolicy": {
            "TrafficRoutingConfiguration": routing,
            "TerminationWaitInSeconds": 60,
            "MaximumExecutionTimeoutInSeconds": 3 * 3600 + 2 * seconds,
        },
        "AutoRollbackConfiguration": {"Alarms": [{"AlarmName": each} for each in (alarm_name(plan.version), *alarms)]},
    }
    return [plan.alarm_call(), AwsCall("sagemaker", "update_endpoint", change)]


def rollback_call(live: Live, autoscales: bool) -> AwsCall:
    """It has no alarms: those that made someone roll back may still be firing."""
    if not live.previous:
        raise FatalError(f"No version before the live one of {live.name} is kept. Deploy that model with --update.")
    config = live.previous.described
    change: dict[str, Any] = {"EndpointName": live.name, "EndpointConfigName": config["EndpointConfigName"]}
    if "ServerlessConfig" not in live.variant:  # The count is kept, unless it is fixed and the update changed it.
        before = config["ProductionVariants"][0]
        same_type = before["InstanceType"] == live.variant["InstanceType"]
        if autoscales and not same_type:
            raise FatalError(
                f"{live.name} autoscales, so SageMaker cannot move it back to {before['InstanceType']}. Deploy the "
                "earlier model with --update, or under a new name."
            )
        same_count = before["InitialInstanceCount"] == live.variant["InitialInstanceCount"]
        change["RetainAllVariantProperties"] = same_type and (autoscales or same_count)
    return AwsCall("sagemaker", "update_endpoint", change)


def change(session: Any, live: Live, call: AwsCall, meanwhile: Callable[[], object] = int) -> None:
    """A rollback also ends in service, so only the config's name tells it from a success."""
    sagemaker = session.client("sagemaker")
    try:
        before = endpoint.wait(sagemaker, live.name)  # It may be autoscaling.
        endpoint.make(session, [call])
        found = endpoint.wait(sagemaker, live.name, meanwhile, before)
    except client.errors(KeyboardInterrupt):
        log.error("%s goes on running, and SageMaker may still be changing it, so all its parts are kept", live.name)
        raise
    endpoint.require_in_service(found, live.name)
    if found["EndpointConfigName"] != call.arguments["EndpointConfigName"]:
        raise RolledBack(f"SageMaker rolled back, and the endpoint is as it was: {endpoint.why(found, live.name)}")


def clean_up(session: Any, name: str, root: client.Location | None) -> None:
    """Keeps the live version and the one before it. What stays costs next to nothing, so a failure only warns."""
    try:
        live = find_live(session, name)
        if PREVIOUS_TAG in live.config.tags:
            removal.remove_alarm(session, live.version)
        for version in live.unused_versions:
            for removed in removal.remove_version(session, name, version, root, {TAG: name}):
                log.info("removed %s", removed)
    except client.errors(FatalError) as error:
        log.warning("some parts that %s no longer needs are left, until the next update or teardown: %s", name, error)
