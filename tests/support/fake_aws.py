"""moto on a local port, with what it lacks of SageMaker: time, updates, and the refusals that the API documents."""

import copy
import functools
import io
import json
import re
import tarfile

import boto3
import botocore.client
import botocore.session
import pytest
from botocore.exceptions import ClientError
from moto.applicationautoscaling.models import applicationautoscaling_backends
from moto.cloudwatch.models import cloudwatch_backends
from moto.core import DEFAULT_ACCOUNT_ID as ACCOUNT
from moto.s3.models import s3_backends
from moto.sagemaker.models import FakeEndpointConfig, sagemaker_backends
from moto.server import ThreadedMotoServer

import harness
from harness import free_port
from safeserve.aws import endpoint
from safeserve.cli import check
from safeserve.cli import package as packaging
from safeserve.cli.main import main
from safeserve.core import settings

ROLE = "arn:aws:iam::123456789012:role/SageMaker"
REGION, BUCKET = "us-east-1", "my-bucket"
SCALING = ["--instance-count=2", "--max-instances=4", "--target-invocations=600"]
ROLLBACK, TEARDOWN = ["deploy", "--name=intents", "--rollback"], ["teardown", "intents"]
_send = botocore.client.BaseClient._make_api_call


def _check_values(value, shape):
    """What botocore leaves to the service: enums, patterns and upper limits."""
    if shape.type_name == "structure":
        for name, each in value.items():
            _check_values(each, shape.members[name])
    elif shape.type_name in ("list", "map"):
        for each in value.values() if shape.type_name == "map" else value:
            _check_values(each, shape.value if shape.type_name == "map" else shape.member)
    elif shape.type_name == "string":
        assert not shape.enum or value in shape.enum
        assert len(value) <= shape.metadata.get("max", len(value))
        pattern = shape.metadata.get("pattern", "")  # Python cannot read Java's Unicode classes.
        assert re.search(r"\\[pu]", pattern) or re.match(pattern, value), (shape.name, value)
    elif shape.type_name == "integer":
        assert value <= shape.metadata.get("max", value)


def refusal(code, message="no"):
    return ClientError({"Error": {"Code": code, "Message": message}}, "it")


def refuse(code):
    def call(*_):
        raise refusal(code)

    return call


class Aws:
    """`instead` maps an operation's name, or "*", to a function of the real call and its arguments."""

    def __init__(self, port):
        self.port = port
        self.reset()

    def reset(self):
        harness.Client(self.port).send("POST", "/moto-api/reset")
        self.instead, self.calls, self.stripped, self.rolls_back = {}, [], [], False
        self._coming, self._now, self._changes = {}, {}, 0  # by endpoint: the descriptions to come, and the last
        boto3.client("s3").create_bucket(Bucket=BUCKET)

    def save(self):
        """Returns a function that brings this state back, which is quicker than deploying again."""
        kept = [
            self.sagemaker,
            s3_backends[ACCOUNT]["aws"],
            applicationautoscaling_backends[ACCOUNT][REGION],
            cloudwatch_backends[ACCOUNT][REGION],
        ]
        holders = [*map(vars, kept), self._coming, self._now]

        def copied(states):
            return copy.deepcopy(states, {id(backend): backend for backend in kept})

        saved = copied(holders)

        def restore():
            for holder, state in zip(holders, copied(saved), strict=True):
                holder.clear()
                holder.update(state)
            self.calls.clear()

        return restore

    def call(self, client, operation, arguments):
        _check_values(arguments, client.meta.service_model.operation_model(operation).input_shape)
        self.calls.append((client.meta.service_model.service_name, operation, arguments))
        real = functools.partial(_send, client, operation, arguments)
        if rule := getattr(self, f"_{operation}", None):
            real = functools.partial(rule, real, arguments)
        try:
            return self.instead.get(operation, self.instead.get("*", lambda *_: real()))(real, arguments)
        finally:
            if operation.startswith("Delete"):
                self.stripped += self._missing_parts()

    def given(self, operation):
        return [arguments for _, name, arguments in self.calls if name == operation]

    @property
    def sagemaker(self):
        return sagemaker_backends[ACCOUNT][REGION]

    @property
    def keys(self):
        return sorted(s3_backends[ACCOUNT]["aws"].buckets[BUCKET].keys)

    def everything(self):
        scaling = applicationautoscaling_backends[ACCOUNT][REGION]
        targets = [each for by_resource in scaling.targets.values() for each in by_resource]
        sagemaker, alarms = self.sagemaker, cloudwatch_backends[ACCOUNT][REGION].alarms
        return [*self.keys, *sagemaker._models, *sagemaker.endpoint_configs, *sagemaker.endpoints, *targets, *alarms]

    def live(self, name="intents"):
        """The config that the endpoint has once what is under way has ended."""
        return [self._now[name], *self._coming[name]][-1]["EndpointConfigName"]

    def _missing_parts(self):
        missing = []
        for name in self.sagemaker.endpoints:
            for version in {self._now[name]["EndpointConfigName"], self.live(name)}:
                model = self.sagemaker._models.get(version)
                key = model and model.primary_container["ModelDataUrl"].removeprefix(f"s3://{BUCKET}/")
                if (
                    version not in self.sagemaker.endpoint_configs
                    or not key
                    or (key not in self.keys and key[-1] != "/")
                ):
                    missing.append(version)
        return missing

    def _state(self, status, config, **more):
        self._changes += 1
        return {"EndpointStatus": status, "EndpointConfigName": config, "LastModifiedTime": self._changes} | more

    def _CreateModel(self, real, given):
        reply = real()
        self.sagemaker._models[given["ModelName"]].enable_network_isolation = given.get("EnableNetworkIsolation", False)
        return reply

    def _CreateEndpoint(self, real, given):
        reply, name = real(), given["EndpointName"]
        self._coming[name] = [self._state(status, given["EndpointConfigName"]) for status in ("Creating", "InService")]
        self._now[name] = self._coming[name][0]
        return reply

    def _DescribeEndpoint(self, real, given):
        found, name = real(), given["EndpointName"]
        if self._coming[name]:
            self._now[name] = self._coming[name].pop(0)
        return found | self._now[name]

    def _refuse_if_busy(self, name):
        if self._coming.get(name):
            raise refusal("ValidationException", "Cannot update in-progress endpoint")

    def _DeleteEndpoint(self, real, given):
        self._refuse_if_busy(given["EndpointName"])
        return real()

    def _UpdateEndpoint(self, _, given):
        name, new = given["EndpointName"], given["EndpointConfigName"]
        self._refuse_if_busy(name)
        old, configs = self.live(name), self.sagemaker.endpoint_configs
        assert new != old
        assert configs[new].production_variants[0]["VariantName"] == configs[old].production_variants[0]["VariantName"]
        watched = given.get("DeploymentConfig", {}).get("AutoRollbackConfiguration", {}).get("Alarms", [])
        assert {each["AlarmName"] for each in watched} <= cloudwatch_backends[ACCOUNT][REGION].alarms.keys()
        ending = [self._state("InService", new)]
        if self.rolls_back:
            ending = [self._state("RollingBack", old), self._state("InService", old, FailureReason="An alarm fired")]
        self._coming[name] = [self._now[name], self._state("Updating", old), *ending]  # The first read is stale.
        return {"EndpointArn": name}


@pytest.fixture(scope="module")
def moto_port():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield port
    server.stop()


@pytest.fixture
def aws(moto_port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{moto_port}")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    monkeypatch.setattr(boto3, "Session", functools.cache(boto3.Session))  # Each would read the API models again.
    monkeypatch.setattr(boto3.session.Session, "client", functools.cache(boto3.session.Session.client))
    monkeypatch.setattr(endpoint, "_POLL", 0)
    # moto's list of instance types ends before Graviton. deploy checks them against botocore's.
    monkeypatch.setattr(FakeEndpointConfig, "validate_instance_type", lambda *_: None)
    fake = Aws(moto_port)
    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", lambda *arguments: fake.call(*arguments))
    yield fake
    assert fake.stripped == []


def deploy(model, *flags):
    return main(
        [
            "deploy",
            str(model),
            "--name=intents",
            f"--role={ROLE}",
            f"--bucket=s3://{BUCKET}/team/",
            "--seconds=0.02",
            *flags,
        ]
    )


def update(model, *flags):
    return main(["deploy", str(model), "--name=intents", "--update", "--seconds=0.02", *flags])


def package(model, path, *flags):
    assert main(["package", "--no-compare", str(model), "-o", str(path), *flags]) == 0
    return str(path)


@pytest.fixture
def quick_deploy(monkeypatch):
    """Leaves out the local check, and packs only the settings."""

    def write(_, path, __, ___, chosen, **____):
        path.with_name("safeserve.json").write_text(settings.to_file(chosen))
        with tarfile.open(path, "w:gz") as archive:
            archive.add(path.with_name("safeserve.json"), "safeserve.json")

    monkeypatch.setattr(check, "climb", lambda _: None)
    monkeypatch.setattr(packaging, "write", write)


def stored(aws):
    """The live version's settings."""
    body = boto3.client("s3").get_object(Bucket=BUCKET, Key=f"team/safeserve-deployments/{aws.live()}/model.tar.gz")
    with tarfile.open(fileobj=io.BytesIO(body["Body"].read())) as archive:
        return json.load(archive.extractfile("safeserve.json"))


def variant(aws):
    return aws.given("CreateEndpointConfig")[-1]["ProductionVariants"][0]
