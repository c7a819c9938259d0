"""Removes what bears our tags, and nothing that an endpoint still needs. Each function yields what it has removed.

They can be stopped anywhere and run again. A version's model goes last, because it is the record of the other parts.
"""

from collections.abc import Iterator
from typing import Any

from safeserve.aws import client, endpoint
from safeserve.aws.client import Location, unless_absent
from safeserve.aws.deployment import ARCHIVES, PREVIOUS_TAG, TAG, alarm_name, archive_place, scalable, version_names
from safeserve.aws.endpoint import Described
from safeserve.core.errors import FatalError
from safeserve.core.log import log


def tear_down(session: Any, name: str, root: Location | None, tags: dict[str, str] | None = None) -> Iterator[str]:
    sagemaker, wanted, running = session.client("sagemaker"), tags or {TAG: name}, True
    try:
        found = endpoint.find(sagemaker, "endpoint", name)
        ours, refusal = _is_ours(found, f"the endpoint {name}", wanted), None
        running = found is not None
        models = [endpoint.find(sagemaker, "model", each) for each in version_names(name)]
        own_models = [each for each in models if each and each.bears(wanted)]
        if ours or (own_models and not found):
            try:
                yield from _remove_scaling(session, name)
            except client.errors() as error:  # The endpoint is what costs money, so it goes all the same.
                refusal = error
        if ours:
            if endpoint.wait(sagemaker, name):  # SageMaker refuses to delete one that is busy.
                sagemaker.delete_endpoint(EndpointName=name)
                if endpoint.wait(sagemaker, name):
                    raise FatalError("SageMaker did not delete the endpoint")
            running = False
            yield f"the endpoint {name}"
        if refusal:
            raise refusal
        root = root or next(filter(None, map(root_of, own_models)), None)
        # Those without a model go first, while another model still tells where their archives are.
        for _, version in sorted(zip(map(bool, models), version_names(name), strict=True)):
            yield from remove_version(session, name, version, root, wanted)
    except client.errors(FatalError) as error:
        state = (
            "may still be running and costing money, so its model and config are kept"
            if running
            else "is gone, and some parts are left"
        )
        raise FatalError(f"{str(error).rstrip('.')}. The endpoint {name} {state}.") from None


def remove_version(
    session: Any, name: str, version: str, root: Location | None, wanted: dict[str, str]
) -> Iterator[str]:
    sagemaker = session.client("sagemaker")
    config, model = (endpoint.find(sagemaker, kind, version) for kind in ("endpoint_config", "model"))
    own_config = _is_ours(config, f"the endpoint config {version}", wanted)
    own_model = _is_ours(model, f"the model {version}", wanted)
    live = endpoint.describe(sagemaker, "endpoint", name)
    if live and config and (live["EndpointConfigName"] == version or live["EndpointStatus"] in endpoint.BUSY):
        if own_config or own_model:
            log.warning("the version %s stays, because the endpoint %s may need it", version, name)
        return
    if own_config:
        sagemaker.delete_endpoint_config(EndpointConfigName=version)
        yield f"the endpoint config {version}"
    if model and own_model and PREVIOUS_TAG in model.tags:
        remove_alarm(session, version)
    for each in dict.fromkeys(filter(None, [root_of(model) if model and own_model else None, root])):
        yield from _remove_archive(session.client("s3"), archive_place(each, version), wanted)
    if own_model:
        sagemaker.delete_model(ModelName=version)
        yield f"the model {version}"


def remove_alarm(session: Any, version: str) -> None:
    unless_absent(session.client("cloudwatch").delete_alarms, AlarmNames=[alarm_name(version)])


def root_of(model: Described) -> Location | None:
    """What `deploy` was given as --bucket. A multi-model endpoint has none."""
    root, found, _ = model.described["PrimaryContainer"]["ModelDataUrl"].rpartition(f"/{ARCHIVES}/")
    return Location.parse(root) if found else None


def _is_ours(part: Described | None, what: str, wanted: dict[str, str]) -> bool:
    if part and not part.bears(wanted):
        log.warning("%s does not bear our tag, so it stays", what)
    return bool(part and part.bears(wanted))


def autoscales(session: Any, name: str) -> bool:
    listed = session.client("application-autoscaling").describe_scalable_targets(
        ServiceNamespace="sagemaker", ResourceIds=[scalable(name)["ResourceId"]]
    )
    return bool(listed["ScalableTargets"])


def _remove_scaling(session: Any, name: str) -> Iterator[str]:
    if autoscales(session, name):
        scaling = session.client("application-autoscaling")
        unless_absent(scaling.delete_scaling_policy, PolicyName=name, **scalable(name))
        scaling.deregister_scalable_target(**scalable(name))
        yield "the autoscaling"


def _remove_archive(s3: Any, place: Location, wanted: dict[str, str]) -> Iterator[str]:
    tagged = unless_absent(s3.get_object_tagging, **place.arguments)
    if tagged and wanted.items() <= {tag["Key"]: tag["Value"] for tag in tagged["TagSet"]}.items():
        version = tagged.get("VersionId") or "null"  # In a versioned bucket, only deleting the version frees the bytes.
        s3.delete_object(**place.arguments, **({} if version == "null" else {"VersionId": version}))
        yield place.url
