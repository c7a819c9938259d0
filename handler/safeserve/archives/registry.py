"""Archives in S3, each under a version that never changes; and SageMaker's model package groups."""

import json
import re
import zipfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.archives.source import checksum_beside, open_model
from safeserve.archives.writer import MAR, TAR
from safeserve.aws.client import Location, unless_absent
from safeserve.checkpoint import archive
from safeserve.core.errors import FatalError
from safeserve.core.files import sha256
from safeserve.wire.message import CSV, JSON, JSON_LINES, TEXT


class Release(NamedTuple):
    location: Location
    version: str
    sha256: str


class Stored(NamedTuple):
    place: Location
    size: int
    pushed: datetime


def check_version(version: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", version, re.ASCII):  # It becomes part of a URL.
        raise FatalError(f"A version must be like 2, 1.1 or v3-rc; got {version!r}.")
    return version


def plan_release(path: Path, root: Location, name: str | None, version: str | None) -> Release:
    """Opens the archive first, so that a broken one never takes a version."""
    if not path.is_file() or not path.name.endswith((MAR, TAR)):
        raise FatalError(f"{path} is not a .mar or .tar.gz file. Make one with `safeserve package`.")
    with open_model(str(path)) as source:
        name, checksum = name or source.name, sha256(path)
    if not path.name.endswith(MAR):
        version = check_version(version or checksum[:12])
        return Release(root.join(name, version, "model.tar.gz"), version, checksum)
    try:
        with zipfile.ZipFile(path) as zipped:
            own = str(json.loads(zipped.read(archive.MANIFEST))["model"].get("modelVersion") or "")
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, AttributeError):
        raise FatalError(f"{path} has no readable {archive.MANIFEST}. Make it with `safeserve package`.") from None
    if own and version not in (None, own):
        raise FatalError(f"{path} holds version {own}, which is what TorchServe would use. Package it as {version}.")
    version = check_version(own or version or checksum[:12])
    # TorchServe keeps a download under its file's name, and refuses a name that it already has.
    return Release(root.join(name, version, f"{name}-{version}{MAR}"), version, checksum)


def upload(s3: Any, path: Path, release: Release) -> bool:
    """Returns False if these very bytes are there already. Whoever writes the checksum's file owns the version."""
    from botocore.exceptions import ClientError

    place = release.location
    conflict = FatalError(f"{place.url} exists with other contents, and a version never changes. Give a new version.")
    found = unless_absent(s3.head_object, **place.arguments)
    if found and found["Metadata"].get("sha256") != release.sha256:
        raise conflict
    line = f"{release.sha256}  {place.key.rpartition('/')[2]}\n"  # as sha256sum --check reads it
    try:
        s3.put_object(Bucket=place.bucket, Key=f"{place.key}.sha256", Body=line.encode(), IfNoneMatch="*")
    except ClientError as error:
        if error.response["Error"]["Code"] not in ("PreconditionFailed", "ConditionalRequestConflict"):
            raise
        if checksum_beside(s3, place) != release.sha256:
            raise conflict from None
    if not found:
        extra = {"Metadata": {"sha256": release.sha256}, "ChecksumAlgorithm": "SHA256"}
        s3.upload_file(str(path), place.bucket, place.key, ExtraArgs=extra)
    return not found


def archives(s3: Any, root: Location) -> Iterator[Stored]:
    """All that lie below the prefix."""
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=root.bucket, Prefix=root.key and f"{root.key}/"):
        for each in page.get("Contents", []):
            if each["Key"].endswith((MAR, TAR)):
                yield Stored(Location(root.bucket, each["Key"]), each["Size"], each["LastModified"])


def register(sagemaker: Any, group: str, image: str, release: Release) -> str:
    """Returns the model package's ARN. A release that the group already has is not added again."""
    container: dict[str, Any] = {"Image": image, "ModelDataUrl": release.location.url}
    if not unless_absent(sagemaker.describe_model_package_group, ModelPackageGroupName=group):
        sagemaker.create_model_package_group(ModelPackageGroupName=group)
    for page in sagemaker.get_paginator("list_model_packages").paginate(ModelPackageGroupName=group):
        for arn in (each["ModelPackageArn"] for each in page["ModelPackageSummaryList"]):
            described = sagemaker.describe_model_package(ModelPackageName=arn).get("InferenceSpecification", {})
            if any(container.items() <= each.items() for each in described.get("Containers", [])):
                return arn
    return sagemaker.create_model_package(
        ModelPackageGroupName=group,
        ModelApprovalStatus="PendingManualApproval",
        InferenceSpecification={
            # Left alone, the stock images start a worker for each core of an instance without a GPU.
            "Containers": [container | {"Environment": {"SAGEMAKER_MODEL_SERVER_WORKERS": "1"}}],
            "SupportedContentTypes": [JSON, JSON_LINES, CSV, TEXT],
            "SupportedResponseMIMETypes": [JSON, JSON_LINES, CSV],
        },
        CustomerMetadataProperties={"version": release.version, "sha256": release.sha256},
    )["ModelPackageArn"]
