"""The manual's IAM policies, against the calls that the commands make."""

import fnmatch
import json
import tarfile

import boto3

from fake_aws import BUCKET, ROLE, ROLLBACK, SCALING, TEARDOWN, deploy, update
from paths import ROOT
from safeserve.cli.main import main


def _needs(service, operation, given):
    """A call's IAM actions. Most have the operation's own name."""
    renamed = {"HeadBucket": "ListBucket", "ListObjectsV2": "ListBucket", "HeadObject": "GetObject"}
    tagging = {"sagemaker": "AddTags", "cloudwatch": "TagResource", "s3": "PutObjectTagging"}
    service = service.removesuffix("-runtime")
    yield f"{service}:{renamed.get(operation, operation)}"
    if {"Tags", "Tagging"} & given.keys():
        yield f"{service}:{tagging[service]}"
    if "ExecutionRoleArn" in given:
        yield "iam:PassRole"


def test_the_iam_policies_allow_every_call_and_little_else(aws, quick_deploy, tiny, tmp_path):
    def allowed(name):
        text = (ROOT / f"docs/iam/{name}.json").read_text()
        boto3.client("iam").create_policy(PolicyName=name, PolicyDocument=text)  # moto checks its grammar
        return {action: each["Resource"] for each in json.loads(text)["Statement"] for action in each["Action"]}

    deployer, role = allowed("deployer"), allowed("execution-role")
    boto3.client("cloudwatch").put_metric_alarm(
        AlarmName="mine", EvaluationPeriods=1, ComparisonOperator="LessThanThreshold"
    )
    with tarfile.open(archive := tmp_path / "m.tar.gz", "w:gz") as packed:
        packed.add(tiny, ".")
    aws.calls.clear()
    push = ["push", str(archive), BUCKET, "--group=intents"]
    assert [main(push), main(push), main(["versions", BUCKET])] == [0, 0, 0]
    assert [deploy(tiny, *SCALING), update(tiny, "--alarm=mine"), main(ROLLBACK), main(TEARDOWN)] == [0, 0, 0, 0]
    needed = {action for call in aws.calls for action in _needs(*call)}
    assert needed <= deployer.keys()
    assert deployer.keys() - needed == {
        *("s3:AbortMultipartUpload", "s3:DeleteObjectVersion"),  # for a large archive, and a versioned bucket
        "cloudwatch:SetAlarmState",  # for a canary that fails
        *("iam:CreateServiceLinkedRole", "sagemaker:UpdateEndpointWeightsAndCapacities"),  # Autoscaling asks for these.
    }
    assert deployer["iam:PassRole"] == ROLE
    for model in aws.given("CreateModel"):
        arn = model["PrimaryContainer"]["ModelDataUrl"].replace("s3://", "arn:aws:s3:::")
        for resources in (role["s3:GetObject"], deployer["s3:PutObject"]):
            assert any(fnmatch.fnmatch(arn, each) for each in resources)
    assert "cloudwatch:DescribeAlarms" in role  # for an update's alarms
