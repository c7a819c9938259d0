"""Updates and rollbacks of an endpoint, against moto."""

import json
import shutil

import boto3
import pytest

from fake_aws import BUCKET, ROLLBACK, SCALING, TEARDOWN, deploy, refusal, refuse, stored, update, variant
from safeserve.aws import images
from safeserve.checkpoint.calibration import Calibration
from safeserve.cli.main import main


def test_updates_keep_the_endpoint_its_settings_and_one_version_to_go_back_to(aws, quick_deploy, tiny, capsys):
    rules = ["--subnets=subnet-1", "--security-groups=sg-1", "--network-isolation", "--kms-key=alias/k"]
    assert (
        deploy(tiny, "--instance-type=ml.g4dn.xlarge", "--image=2.1.0", *SCALING, *rules, "--tag=team=a", "--env=A=b=c")
        == 0
    )
    assert main(ROLLBACK) == 1
    for expected in ("intents--2", "intents--3", "intents"):
        assert (update(tiny), aws.live()) == (0, expected)
    first, *_, last = aws.given("CreateModel")
    assert first | {"Tags": None} == last | {"Tags": None}
    assert {"Key": "team", "Value": "a"} in last["Tags"]
    assert aws.given("CreateEndpointConfig")[0]["ProductionVariants"] == [variant(aws)]
    assert aws.given("PutObject")[-1]["SSEKMSKeyId"] == "alias/k"
    assert sorted(aws.sagemaker._models) == sorted(aws.sagemaker.endpoint_configs) == ["intents", "intents--3"]
    assert (len(aws.keys), len(aws.everything())) == (2, 8)
    routing = aws.given("UpdateEndpoint")[-1]["DeploymentConfig"]["BlueGreenUpdatePolicy"][
        "TrafficRoutingConfiguration"
    ]
    assert (routing["Type"], routing["CanarySize"]["Value"]) == ("CANARY", 1)

    assert update(tiny, "--instance-type=ml.g5.xlarge") == 1
    assert "autoscales" in capsys.readouterr().err
    assert (main(ROLLBACK), aws.live()) == (0, "intents--3")
    assert (main(ROLLBACK), aws.live()) == (1, "intents--3")  # and not forward again, to the bad one
    assert (main(TEARDOWN), aws.everything()) == (0, [])


def test_a_rollback_is_no_success_and_the_version_before_stays(aws, quick_deploy, tiny, capsys):
    assert (deploy(tiny), update(tiny)) == (0, 0)
    kept, aws.rolls_back = aws.everything(), True
    aws.calls.clear()
    assert (update(tiny), aws.live(), aws.everything()) == (1, "intents--2", kept)
    assert "rolled back, and the endpoint is as it was: An alarm fired" in capsys.readouterr().err
    assert aws.given("InvokeEndpoint")  # Without traffic, no alarm could fire.
    aws.rolls_back = False
    assert (update(tiny, "--max-p99-ms=0.001"), aws.live(), aws.everything()) == (1, "intents--2", kept)
    assert (update(tiny, "--alarm=typo"), "does not exist" in capsys.readouterr().err) == (1, True)


def test_an_update_keeps_a_private_registry_and_a_rollback_the_old_size(aws, quick_deploy, tiny):
    mirror = images.choose(None, "us-east-1", False).replace("763104351884", "111122223333")
    assert deploy(tiny, f"--image={mirror}", "--instance-count=8", "--env=SAGEMAKER_MODEL_SERVER_WORKERS=4") == 0
    assert update(tiny, "--instance-type=ml.g4dn.xlarge", "--instance-count=1", "--tag=team=b") == 0
    container = aws.given("CreateModel")[-1]["PrimaryContainer"]
    assert container["Image"] == mirror.replace("cpu-py312", "gpu-py312-cu124")
    assert container["Environment"] == {"SAGEMAKER_MODEL_SERVER_WORKERS": "4"}
    assert aws.given("AddTags")[0]["Tags"] == [{"Key": "team", "Value": "b"}]
    assert (main(ROLLBACK), aws.given("UpdateEndpoint")[-1]["RetainAllVariantProperties"]) == (0, False)


def test_a_rollback_that_fails_says_that_the_bad_version_serves(aws, quick_deploy, tiny, capsys):
    assert deploy(tiny) == 0
    denied = refuse("AccessDeniedException")
    aws.instead["UpdateEndpoint"] = lambda real, given: real() if "DeploymentConfig" in given else denied(real, given)
    assert (update(tiny, "--max-p99-ms=0.001"), aws.live()) == (1, "intents--2")
    assert "may still be serving. Run: safeserve deploy --name intents --rollback" in capsys.readouterr().err


def test_an_update_keeps_the_settings_that_nothing_replaces(aws, quick_deploy, tiny, tmp_path, capsys):
    def own():
        return {name: stored(aws).get(name) for name in ("threshold", "max_texts", "device")}

    assert deploy(tiny, "--threshold=0.8", "--max-texts=9", "--instance-type=ml.g4dn.xlarge") == 0
    assert (update(tiny, "--instance-type=ml.m5.xlarge"), own()) == (
        0,
        {"threshold": 0.8, "max_texts": 9, "device": None},
    )
    (folder := shutil.copytree(tiny, tmp_path / "m")).joinpath("safeserve.json").write_text('{"max_texts": 5}')
    assert (update(folder, "--threshold=0.7"), own()) == (0, {"threshold": 0.7, "max_texts": 5, "device": None})
    (folder / "calibration.json").write_text(Calibration(1, 0.6, 0.9, 100, "").as_text())
    assert (update(folder), own()) == (0, {"threshold": None, "max_texts": 5, "device": None})
    boto3.client("s3").put_object(Bucket=BUCKET, Key=f"team/safeserve-deployments/{aws.live()}/model.tar.gz", Body=b"")
    assert (update(tiny), "would lose them" in capsys.readouterr().err) == (1, True)
    assert (update(tiny, "--reset-settings"), set(own().values())) == (0, {None})


def test_resetting_also_drops_the_settings_that_are_variables(aws, quick_deploy, tiny):
    assert deploy(tiny, "--workers=3", "--env=SAFESERVE_MAX_TEXTS=9", "--env=TEAM=a") == 0
    assert update(tiny, "--reset-settings") == 0
    model = boto3.client("sagemaker").describe_model(ModelName=aws.live())
    variables = model["PrimaryContainer"]["Environment"]
    names = ("SAGEMAKER_MODEL_SERVER_WORKERS", "SAFESERVE_MAX_TEXTS", "TEAM")
    assert list(map(variables.get, names)) == ["1", None, "a"]


def test_a_fleet_that_has_grown_is_not_shrunk_by_an_update_or_a_rollback(aws, quick_deploy, tiny):
    assert (deploy(tiny, *SCALING), update(tiny, *SCALING[1:], "--instance-count=3"), main(ROLLBACK)) == (0, 0, 0)
    assert [each["RetainAllVariantProperties"] for each in aws.given("UpdateEndpoint")] == [True, True]


def test_a_rollback_to_another_type_is_refused_once_the_endpoint_autoscales(aws, quick_deploy, tiny, capsys):
    assert (deploy(tiny), update(tiny, "--instance-type=ml.c5.xlarge", *SCALING), main(ROLLBACK)) == (0, 0, 1)
    assert ("autoscales" in capsys.readouterr().err, len(aws.given("UpdateEndpoint"))) == (True, 1)


@pytest.mark.parametrize("failed_before", [False, True])
def test_the_canary_notices_a_version_that_hangs_or_refuses(aws, quick_deploy, tiny, failed_before):
    def invoke(real, _):
        if aws._coming["intents"] or (failed_before and aws.live() == "intents"):
            raise refusal("ModelError", "Received client error (429)")
        return real()

    assert deploy(tiny) == 0
    aws.instead["InvokeEndpoint"] = invoke
    assert (update(tiny), aws.live()) == ((0, "intents--2") if failed_before else (1, "intents"))
    assert bool(aws.given("SetAlarmState")) != failed_before
    assert "InvocationModelErrors" in json.dumps(aws.given("PutMetricAlarm"))
