"""push, deploy, teardown and loadtest against moto. botocore checks each call against its API model as it sends it."""

import hashlib
import json
import re
import socket
from urllib.parse import urlencode

import boto3
import botocore.client
import pytest
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer

import harness
import hosts
import models
from answers import assert_right
from safeserve.aws import endpoint, images
from safeserve.cli import check
from safeserve.cli.main import main
from safeserve.core.errors import FatalError
from safeserve.launcher.address import free_port

ROLE = "arn:aws:iam::123456789012:role/SageMaker"
SCALING = ["--instance-count=2", "--max-instances=4", "--target-invocations=600"]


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


@pytest.fixture(scope="module")
def moto_port():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield port
    server.stop()


@pytest.fixture
def aws(moto_port, monkeypatch):
    """Maps an operation's name to a function that stands in for its call, as a failing AWS would."""
    harness.Client(moto_port).send("POST", "/moto-api/reset")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{moto_port}")
    call, instead = botocore.client.BaseClient._make_api_call, {}

    def checked(client, operation, arguments):
        _check_values(arguments, client.meta.service_model.operation_model(operation).input_shape)
        return instead.get(operation, lambda real, _: real())(lambda: call(client, operation, arguments), arguments)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", checked)
    monkeypatch.setattr(endpoint, "_POLL", 0)
    boto3.client("s3").create_bucket(Bucket="models")
    return instead


def everything():
    sagemaker = boto3.client("sagemaker")
    scaling = boto3.client("application-autoscaling")
    return [
        *(each["Key"] for each in boto3.client("s3").list_objects_v2(Bucket="models").get("Contents", [])),
        *sagemaker.list_models()["Models"],
        *sagemaker.list_endpoint_configs()["EndpointConfigs"],
        *sagemaker.list_endpoints()["Endpoints"],
        *scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"],
        *scaling.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"],
    ]


def deploy(model, *flags):
    required = ["--name=intents", f"--role={ROLE}", "--bucket=s3://models/team/", "--seconds=0.3"]
    return main(["deploy", str(model), *required, *flags])


def package(model, path, *flags):
    assert main(["package", "--no-compare", str(model), "-o", str(path), *flags]) == 0
    return str(path)


def refuse(code):
    def call(*_):
        raise ClientError({"Error": {"Code": code, "Message": "no"}}, "it")

    return call


def test_deploy_then_teardown_twice(aws, tiny, capsys):
    def check_config(real, arguments):
        variants.extend(arguments["ProductionVariants"])
        return real()

    variants, aws["CreateEndpointConfig"] = [], check_config
    assert deploy(tiny, "--instance-type=ml.g4dn.xlarge", *SCALING) == 0
    assert "p99" in capsys.readouterr().out
    assert [(each["InferenceAmiVersion"], each["InitialInstanceCount"]) for each in variants] == [
        ("al2-ami-sagemaker-inference-gpu-2", 2)
    ]
    assert len(created := everything()) == 6
    assert deploy(tiny) == 1
    assert len(everything()) == len(created)
    for _ in range(2):
        assert main(["teardown", "intents"]) == 0
        assert everything() == []


def _fails_after_a_while():
    statuses = ["Failed", "Creating", "Creating"]

    def describe(real, _):
        return real() | {"EndpointStatus": statuses.pop() if statuses[1:] else "Failed", "FailureReason": "No capacity"}

    return describe


def _interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("operation", "failure", "flags", "code"),
    [
        ("CreateModel", refuse("AccessDeniedException"), [], 1),
        ("CreateEndpoint", refuse("ResourceLimitExceeded"), [], 1),
        ("DescribeEndpoint", _fails_after_a_while(), [], 1),
        ("PutScalingPolicy", refuse("AccessDeniedException"), [], 1),
        ("InvokeEndpoint", refuse("ModelError"), [], 1),
        ("InvokeEndpoint", _interrupt, [], 130),
        ("nothing", None, ["--max-p99-ms=0.001"], 1),
    ],
)
def test_a_deploy_that_fails_leaves_nothing_behind(aws, tiny, monkeypatch, operation, failure, flags, code):
    monkeypatch.setattr(check, "climb", lambda _: None)  # The test above runs it.
    aws[operation] = failure
    assert deploy(tiny, *SCALING, *flags) == code
    assert everything() == []


def test_a_model_that_cannot_serve_and_a_dry_run_create_nothing(aws, tiny, tmp_path, capsys):
    assert deploy(models.save_classifier(tmp_path / "m", vocab_size=100)) == 1
    aws["DescribeEndpoint"] = aws["HeadObject"] = refuse("a dry run calls nothing")
    assert deploy(tiny, "--dry-run", "--instance-type=ml.g5.xlarge", "--image=mine:cu130", *SCALING) == 0
    plan = capsys.readouterr().out
    assert all(
        word in plan for word in ("create_endpoint", "gpu-4-1", "put_scaling_policy", "team/safeserve-deployments")
    )
    assert everything() == []


def test_a_refused_step_of_teardown_does_not_leave_the_endpoint_running(aws, tiny, monkeypatch):
    monkeypatch.setattr(check, "climb", lambda _: None)
    assert deploy(tiny) == 0
    aws["DescribeScalableTargets"] = refuse("AccessDeniedException")
    assert main(["teardown", "intents"]) == 1
    aws.clear()
    assert everything() == []


def test_a_rollback_spares_what_another_run_created_meanwhile(aws, tiny, monkeypatch):
    monkeypatch.setattr(check, "climb", lambda _: None)
    assert deploy(tiny) == 0
    monkeypatch.setattr(endpoint, "check_unused", lambda *_: None)
    aws["PutObject"] = refuse("AccessDenied")
    assert deploy(tiny) == 1
    assert len(everything()) == 4


def test_teardown_leaves_what_it_did_not_create(aws):
    key = "safeserve-deployments/intents/model.tar.gz"
    boto3.client("s3").put_object(Bucket="models", Key=key, Body=b"theirs")
    container = {"Image": "theirs", "ModelDataUrl": f"s3://models/{key}"}
    boto3.client("sagemaker").create_model(ModelName="intents", PrimaryContainer=container, ExecutionRoleArn=ROLE)
    assert main(["teardown", "intents", "--bucket=models"]) == 0
    assert len(everything()) == 2


@pytest.mark.parametrize(
    ("instance", "image", "cuda", "ami"),
    [
        ("ml.m5.xlarge", "mine:cu130", None, None),
        ("ml.g4dn.xlarge", images.stock_image("eu-west-1", True), None, "gpu-2"),
        ("ml.g6.xlarge", "pytorch-inference:2.8.0-gpu-py312-cu129-ubuntu22.04", None, "gpu-3-1"),
        ("ml.p5.48xlarge", "mine:latest", "13", "gpu-4-1"),
    ],
)
def test_the_host_image_suits_the_containers_cuda(instance, image, cuda, ami):
    chosen = images.choose_ami(instance, image, cuda)
    assert (chosen and chosen.partition("inference-")[2]) == ami


def test_an_image_whose_cuda_is_unknown_is_not_guessed_at():
    with pytest.raises(FatalError, match="give --cuda"):
        images.choose_ami("ml.g5.xlarge", "mine:latest", None)


def test_push_keeps_a_version_as_it_is_and_adds_it_to_a_group_once(aws, tiny, tmp_path, capsys):
    archive = package(tiny, tmp_path / "model.tar.gz")
    command = ["push", archive, "s3://models/team", "--name=intents", "--version=3", "--group=intents"]
    assert (main(command), main(command)) == (0, 0)
    s3, key = boto3.client("s3"), "team/intents/3/model.tar.gz"
    stored = s3.get_object(Bucket="models", Key=key)["Body"].read()
    assert stored == (tmp_path / "model.tar.gz").read_bytes()
    line = s3.get_object(Bucket="models", Key=f"{key}.sha256")["Body"].read().decode()
    assert line == f"{hashlib.sha256(stored).hexdigest()}  model.tar.gz\n"
    [listed] = boto3.client("sagemaker").list_model_packages(ModelPackageGroupName="intents")["ModelPackageSummaryList"]
    assert capsys.readouterr().out.splitlines()[-2:] == [f"s3://models/{key}", listed["ModelPackageArn"]]
    package(tiny, archive, "--compile=off")
    assert main(command) == 1
    assert s3.get_object(Bucket="models", Key=key)["Body"].read() == stored


def test_a_pushed_archive_is_served_from_s3_if_its_checksum_holds(aws, tiny, tmp_path, capsys):
    archive = package(tiny, tmp_path / "model.tar.gz", "--model-version=3", "--compile=off")
    assert main(["push", archive, "s3://models", "--name=intents"]) == 0
    url = capsys.readouterr().out.splitlines()[-1]
    with harness.safeserve(url, tmp_path) as server:
        assert server.wait()["model_version"] == "3"
        assert_right(tiny, "my card", server.post({"inputs": "my card"}).json()[0])
    package(tiny, archive, "--model-version=4")
    boto3.client("s3").upload_file(archive, "models", url.removeprefix("s3://models/"))
    for address, cause in (
        (url, "was pushed with"),
        ("s3://models/other.mar", "does not exist"),
        ("s3://models", "push"),
    ):
        assert main(["check", address]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_torchserve_registers_a_pushed_mar_and_moves_to_a_new_version_under_load(aws, tiny, tmp_path, capsys):
    def register(model, version):
        archive = package(model, tmp_path / "intents.mar", f"--model-version={version}", "--compile=off")
        assert main(["push", archive, "models", "--presign"]) == 0
        query = urlencode(
            {"url": capsys.readouterr().out.splitlines()[-1], "initial_workers": 1, "synchronous": "true"}
        )
        assert (reply := management.send("POST", f"/models?{query}")).status == 200, reply

    def answers_after(count):
        harness.wait_for(lambda: len(calls) > count + 50, 60, "answers")

    newer, path = models.save_classifier(tmp_path / "newer", id2label={0: "x", 1: "y"}), "/predictions/intents"
    with hosts.plain_torchserve(tmp_path, "--enable-model-api") as (server, management):
        register(tiny, "1")
        with harness.load(server.port, 4, models.texts(20), path=path) as calls:
            register(newer, "2")
            assert management.send("PUT", "/models/intents/2/set-default").status == 200
            answers_after(len(calls))
            assert management.send("DELETE", "/models/intents/1").status == 200
            answers_after(len(calls))
        assert {call.response.status for call in calls} == {200}
        labels = [call.response.json()[0]["label"] for call in calls]
        assert (labels[0] in models.LABELS, labels[-1] in "xy") == (True, True)
        for call, label in zip(calls, labels, strict=True):
            assert_right(newer if label in "xy" else tiny, call.text, call.response.json()[0])

        url = f"http://127.0.0.1:{server.port}{path}"
        (texts := tmp_path / "texts.csv").write_text("id,text\n1,my card\n2,a fee\n")
        assert main(["loadtest", url, "--requests=40", f"--texts={texts}", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["requests"], report["errors"]) == (40, {})
        assert 0 < report["p50_ms"] <= report["p99_ms"] <= report["max_ms"]
        (body := tmp_path / "bad.json").write_text('{"inputs": null}')
        assert main(["loadtest", url, "--requests=4", f"--body={body}"]) == 1
        assert "4 HTTP 400" in capsys.readouterr().out


def test_a_load_test_of_a_closed_port_fails_and_names_the_error(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["loadtest", f"127.0.0.1:{closed.getsockname()[1]}", "--requests=2", "--max-error-rate=100%"]) == 1
    assert "2 ConnectionRefusedError" in capsys.readouterr().out
