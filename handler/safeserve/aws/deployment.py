"""One version of an endpoint, as the calls that create it."""

import math
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from safeserve.aws import instances
from safeserve.aws.client import AwsCall, Location

# Every part bears the first two: the endpoint's name, and the run that made it. An update's parts also name the run
# whose version they replace.
TAG, RUN_TAG, PREVIOUS_TAG = "safeserve-deployment", "safeserve-run", "safeserve-previous"
KEY_TAG = "safeserve-kms-key"  # for the next update, since a config with local disks cannot name the key
VARIANT = "AllTraffic"
ARCHIVES = "safeserve-deployments"
_USUAL_VOLUME = 30e9
ERROR_RATE = 0.01


class Instances(NamedTuple):
    type: str
    number: int
    ami: str | None = None
    most: int | None = None  # with autoscaling
    target: float | None = None  # invocations a minute for each instance


class Serverless(NamedTuple):
    megabytes: int
    concurrency: int


def version_names(name: str) -> list[str]:
    """Of the model and the config: the live version's, the previous one's and a new one's, which take turns."""
    return [name, f"{name[:60]}--2", f"{name[:60]}--3"]


def archive_place(root: Location, version: str) -> Location:
    return root.join(ARCHIVES, version, "model.tar.gz")


def alarm_name(version: str) -> str:
    return f"safeserve-{version}-errors"


def scalable(name: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


@dataclass(frozen=True, kw_only=True)
class Deployment:
    name: str
    version: str
    role: str
    root: Location  # where the archive goes; for a multi-model endpoint, where the user's archives are
    image: str
    hosting: Instances | Serverless
    environment: dict[str, str]
    start_seconds: float
    weights: int = 0  # bytes
    multi_model: bool = False
    vpc: dict[str, list[str]] | None = None
    isolated: bool = False
    kms_key: str | None = None
    users_tags: dict[str, str] = field(default_factory=dict)
    previous: str | None = None  # the run whose version this one replaces
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # so that a failure spares another run's parts

    @property
    def own_tags(self) -> dict[str, str]:
        return {TAG: self.name, RUN_TAG: self.run}

    def version_calls(self, archive: Path) -> list[AwsCall]:
        calls = [] if self.multi_model else [self._upload(archive)]
        return [*calls, self._model(), self._config()]

    def endpoint_call(self) -> AwsCall:
        names = {"EndpointName": self.name, "EndpointConfigName": self.version}
        return AwsCall("sagemaker", "create_endpoint", names | self._tags())

    def alarm_call(self) -> AwsCall:
        """It watches only the new instances, so that an update can replace a version that is failing."""
        dimensions = {"EndpointName": self.name, "VariantName": VARIANT, "EndpointConfigName": self.version}
        described = [{"Name": name, "Value": value} for name, value in dimensions.items()]

        def share(name: str, metric: str) -> dict[str, Any]:
            source = {"Namespace": "AWS/SageMaker", "MetricName": metric, "Dimensions": described}
            return {"Id": name, "MetricStat": {"Metric": source, "Period": 60, "Stat": "Average"}, "ReturnData": False}

        alarm = {
            "AlarmName": alarm_name(self.version),
            # Time-outs, resets and malformed replies count only among the model's errors, and so do callers' faults.
            "Metrics": [
                share("server", "Invocation5XXErrors"),
                share("model", "InvocationModelErrors"),
                share("caller", "Invocation4XXErrors"),
                {"Id": "failed", "Expression": "MAX([FILL(server, 0), FILL(model, 0) - FILL(caller, 0)])"},
            ],
            "EvaluationPeriods": 1,
            "Threshold": ERROR_RATE,
            "ComparisonOperator": "GreaterThanThreshold",
            "TreatMissingData": "notBreaching",
        }
        return AwsCall("cloudwatch", "put_metric_alarm", alarm | self._tags())

    def tagging_calls(self, endpoint_arn: str) -> list[AwsCall]:
        """For an update, since the endpoint is what the bill names."""
        tags = [{"Key": key, "Value": value} for key, value in self.users_tags.items()]
        return [AwsCall("sagemaker", "add_tags", {"ResourceArn": endpoint_arn, "Tags": tags})] if tags else []

    def scaling_calls(self) -> list[AwsCall]:
        hosting = self.hosting
        if isinstance(hosting, Serverless) or hosting.most is None:
            return []
        tracking = {
            "TargetValue": hosting.target,
            "PredefinedMetricSpecification": {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"},
        }
        arguments: dict[str, dict[str, Any]] = {
            "register_scalable_target": {"MinCapacity": hosting.number, "MaxCapacity": hosting.most},
            "put_scaling_policy": {
                "PolicyName": self.name,
                "PolicyType": "TargetTrackingScaling",
                "TargetTrackingScalingPolicyConfiguration": tracking,
            },
        }
        return [
            AwsCall("application-autoscaling", name, scalable(self.name) | given) for name, given in arguments.items()
        ]

    def _tags(self) -> dict[str, Any]:
        notes = {PREVIOUS_TAG: self.previous, KEY_TAG: self.kms_key}
        tags = self.users_tags | self.own_tags | {key: value for key, value in notes.items() if value}
        return {"Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}

    def _upload(self, archive: Path) -> AwsCall:
        extra = {"Tagging": urlencode(self.own_tags), "ChecksumAlgorithm": "SHA256"}
        if self.kms_key:
            extra |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": self.kms_key}
        place = archive_place(self.root, self.version)
        return AwsCall("s3", "upload_file", {"Filename": str(archive), **place.arguments, "ExtraArgs": extra})

    def _model(self) -> AwsCall:
        container: dict[str, Any] = {"Image": self.image, "Environment": self.environment}
        if self.multi_model:
            container |= {"Mode": "MultiModel", "ModelDataUrl": self.root.url.rstrip("/") + "/"}
        else:
            container["ModelDataUrl"] = archive_place(self.root, self.version).url
        model: dict[str, Any] = {
            "ModelName": self.version,
            "PrimaryContainer": container,
            "ExecutionRoleArn": self.role,
        }
        if self.vpc:
            model["VpcConfig"] = self.vpc
        if self.isolated:
            model["EnableNetworkIsolation"] = True
        return AwsCall("sagemaker", "create_model", model | self._tags())

    def _config(self) -> AwsCall:
        hosting = self.hosting
        variant: dict[str, Any] = {"VariantName": VARIANT, "ModelName": self.version}
        config: dict[str, Any] = {"EndpointConfigName": self.version, "ProductionVariants": [variant]}
        if isinstance(hosting, Serverless):
            variant["ServerlessConfig"] = {"MemorySizeInMB": hosting.megabytes, "MaxConcurrency": hosting.concurrency}
        else:
            variant |= self._on_instances(hosting)
        if self.kms_key and (isinstance(hosting, Serverless) or not instances.has_local_disk(hosting.type)):
            config["KmsKeyId"] = self.kms_key
        return AwsCall("sagemaker", "create_endpoint_config", config | self._tags())

    def _on_instances(self, hosting: Instances) -> dict[str, Any]:
        variant: dict[str, Any] = {"InstanceType": hosting.type, "InitialInstanceCount": hosting.number}
        # Longer than our own start_timeout, so that the log has our reason.
        variant["ContainerStartupHealthCheckTimeoutInSeconds"] = min(3600, math.ceil(self.start_seconds) + 300)
        if hosting.ami:
            variant["InferenceAmiVersion"] = hosting.ami
        if (disk := 2.5 * self.weights) > _USUAL_VOLUME:  # the archive, its contents, and room to spare
            variant["ModelDataDownloadTimeoutInSeconds"] = 3600
            if not instances.has_local_disk(hosting.type):
                variant["VolumeSizeInGB"] = min(512, math.ceil(disk / 1e9))
        return variant
