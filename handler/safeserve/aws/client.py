"""boto3, with its failures as one line each."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safeserve.core import extras
from safeserve.core.errors import FatalError

_ABSENT = re.compile(
    r"Could not find|does not exist|Not ?Found|NoSuch(Key|Bucket)|No scal(able target|ing policy)", re.IGNORECASE
)


class AwsCall(NamedTuple):
    service: str
    operation: str
    arguments: dict[str, Any]


class Location(NamedTuple):
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "Location":
        if not (found := re.fullmatch(r"(?:s3://)?([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?", url)):
            raise FatalError(f"{url!r} is not a place in S3. Write it as s3://BUCKET or s3://BUCKET/PREFIX.")
        return cls(found[1], (found[2] or "").strip("/"))

    def join(self, *parts: str) -> "Location":
        return Location(self.bucket, "/".join(filter(None, [self.key, *parts])))

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def arguments(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}


@contextlib.contextmanager
def session(region: str | None) -> Iterator[Any]:
    extras.require("aws", "This command calls AWS", "boto3")
    import boto3

    try:
        yield boto3.Session(region_name=region)
    except errors() as error:
        raise FatalError(f"AWS: {error}") from None


def unless_absent(call: Callable[..., Any], **arguments: Any) -> Any:
    """None if the thing does not exist. SageMaker says so with the same code that it gives any bad argument."""
    from botocore.exceptions import ClientError

    try:
        return call(**arguments)
    except ClientError as error:
        if _ABSENT.search(str(error)):
            return None
        raise


def errors(*more: type[BaseException]) -> tuple[type[BaseException], ...]:
    """AWS's refusals, and failures to reach it."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    return BotoCoreError, ClientError, Boto3Error, *more


def may_pass(error: BaseException) -> bool:
    """Whether the same call may work in a moment."""
    response = getattr(error, "response", None)
    if not response:
        return True
    return (
        "Throttl" in response["Error"]["Code"] or response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
    )


def bucket_region(session: Any, bucket: str) -> str | None:
    if not (found := unless_absent(session.client("s3").head_bucket, Bucket=bucket)):
        raise FatalError(f"The bucket {bucket} does not exist.")
    return found.get("BucketRegion")
