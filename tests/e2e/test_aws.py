"""deploy and teardown, against moto. botocore checks each call against its API model as it sends it."""

import contextlib
import fnmatch
import io
import json
import re
import shutil
import signal
import subprocess
import tarfile
import threading

import boto3
import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

import models
import natives
from fake_aws import BUCKET, ROLE, SCALING, deploy, package, refusal, refuse, update
from paths import ROOT
from safeserve.aws import images, instances
from safeserve.checkpoint.calibration import Calibration
from safeserve.cli import check, rollout
from safeserve.cli import package as packaging
from safeserve.cli.main import main
from safeserve.core import settings

OURS = "123456789012.dkr.ecr.us-east-1.amazonaws.com/safeserve:cpu"
ROLLBACK, TEARDOWN = ["deploy", "--name=intents", "--rollback"], ["teardown", "intents"]


@pytest.fixture
def quick(monkeypatch):
    """Leaves out the local check, and packs only the settings. The first test does both in full."""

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


def test_deploy_then_teardown_twice(aws, tiny, tmp_path, capsys):
    assert deploy(tiny, *SCALING) == 0
    assert "p99" in capsys.readouterr().out
    assert aws.given("CreateModel")[0]["PrimaryContainer"]["Image"].endswith(
        ":2.6.0-transformers5.5.3-cpu-py312-ubuntu22.04"
    )
    boto3.client("s3").download_file(BUCKET, aws.keys[0], str(tmp_path / "model.tar.gz"))
    with tarfile.open(tmp_path / "model.tar.gz") as archive:
        assert archive.getmember("code/safeserve-native").mode == 0o755
    assert (stored(aws)["request_timeout"], stored(aws)["stream_timeout"]) == (55, 470)
    assert len(created := aws.everything()) == 5
    assert deploy(tiny) == 1
    assert aws.everything() == created
    for _ in range(2):
        assert main(TEARDOWN) == 0
        assert aws.everything() == []


def _fails_after_a_while(real, _):
    found = real()
    return found | {"EndpointStatus": found["EndpointStatus"].replace("InService", "Failed")}


@pytest.fixture(autouse=True)
def interruptible():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def _interrupt(real, *_):
    """As with Ctrl-C, only the main thread is interrupted. An upload or a load test's request on another goes on."""
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    return real()


@pytest.mark.parametrize(
    ("operation", "failure", "flags", "code"),
    [
        ("CreateEndpoint", refuse("ResourceLimitExceeded"), [], 1),
        ("DescribeEndpoint", _fails_after_a_while, [], 1),
        ("PutScalingPolicy", refuse("AccessDeniedException"), [], 1),
        ("InvokeEndpoint", refuse("ModelError"), [], 1),
        ("InvokeEndpoint", _interrupt, [], 130),
        ("nothing", None, ["--max-p99-ms=0.001"], 1),
    ],
)
def test_a_deploy_that_fails_leaves_nothing_behind(aws, quick, tiny, operation, failure, flags, code):
    aws.instead[operation] = failure
    assert deploy(tiny, *SCALING, *flags) == code
    assert aws.everything() == []


def test_passing_errors_do_not_cost_a_healthy_endpoint(aws, quick, tiny):
    def after_creation(errors):
        def call(real, _):
            if errors and aws.sagemaker.endpoints:
                raise errors.pop()
            return real()

        return call

    aws.instead["DescribeEndpoint"] = after_creation(
        [refusal("ThrottlingException"), ConnectionClosedError(endpoint_url="")] * 5
    )
    aws.instead["PutScalingPolicy"] = after_creation([refusal("ObjectNotFoundException", "No scalable target")] * 2)
    assert deploy(tiny, *SCALING) == 0


def _refused(_):
    raise refusal("AccessDeniedException")


def _reply_lost(real):
    with contextlib.suppress(ClientError):
        real()
    raise ConnectionClosedError(endpoint_url="")


@pytest.mark.parametrize("fault", [_refused, _reply_lost, pytest.param(_interrupt, marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", ["deploy", "update", "teardown", pytest.param("rollback", marks=pytest.mark.slow)])
def test_a_failure_at_any_call_strips_no_endpoint_hides_none_and_can_be_cleared_up(
    aws, quick, tiny, capsys, command, fault
):
    steps = {
        "deploy": lambda: deploy(tiny, *SCALING, "--clients=1", "--seconds=1e-9"),
        "update": lambda: update(tiny, "--clients=1", "--seconds=1e-9"),
        "rollback": lambda: main(ROLLBACK),
        "teardown": lambda: main(TEARDOWN),
    }
    before = [] if command == "deploy" else ["deploy", "update"]
    assert [steps[each]() for each in before] == [0] * len(before)
    restore, at_first = aws.save(), aws.everything()

    def run(failing):
        restore()
        assert aws.everything() == at_first
        capsys.readouterr()
        aws.instead["*"] = lambda real, _: fault(real) if len(aws.calls) - 1 == failing else real()
        code = steps[command]()
        aws.instead.clear()
        return code

    assert run(None) == 0
    operations = [name for _, name, _ in aws.calls]
    for failing, operation in enumerate(operations):
        repeats = operation == "InvokeEndpoint" == operations[failing - 1]
        if repeats or (fault is _reply_lost and re.match("Describe|List|Head|Get", operation)):
            continue
        code, said = run(failing), "".join(capsys.readouterr())
        assert aws.stripped == [], (failing, operation)
        assert code == 130 or fault is not _interrupt, (failing, operation)
        if aws.sagemaker.endpoints and command in ("deploy", "teardown"):
            assert re.search("costs money|costing money", said), (failing, operation, said)
        if command in ("update", "rollback") and code == 0:
            assert aws.live() == {"update": "intents--3", "rollback": "intents"}[command], (failing, operation)
        assert main(TEARDOWN + [f"--bucket={BUCKET}/team"] * (command == "deploy")) == 0
        assert (aws.everything(), aws.stripped) == ([], []), (failing, operation)


def test_updates_keep_the_endpoint_its_settings_and_one_version_to_go_back_to(aws, quick, tiny, capsys):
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


def test_a_rollback_is_no_success_and_the_version_before_stays(aws, quick, tiny, capsys):
    assert (deploy(tiny), update(tiny)) == (0, 0)
    kept, aws.rolls_back = aws.everything(), True
    aws.calls.clear()
    assert (update(tiny), aws.live(), aws.everything()) == (1, "intents--2", kept)
    assert "rolled back, and the endpoint is as it was: An alarm fired" in capsys.readouterr().err
    assert aws.given("InvokeEndpoint")  # Without traffic, no alarm could fire.
    aws.rolls_back = False
    assert (update(tiny, "--max-p99-ms=0.001"), aws.live(), aws.everything()) == (1, "intents--2", kept)
    assert (update(tiny, "--alarm=typo"), "does not exist" in capsys.readouterr().err) == (1, True)


def test_an_update_keeps_a_private_registry_and_a_rollback_the_old_size(aws, quick, tiny):
    mirror = images.choose(None, "us-east-1", False).replace("763104351884", "111122223333")
    assert deploy(tiny, f"--image={mirror}", "--instance-count=8", "--env=SAGEMAKER_MODEL_SERVER_WORKERS=4") == 0
    assert update(tiny, "--instance-type=ml.g4dn.xlarge", "--instance-count=1", "--tag=team=b") == 0
    container = aws.given("CreateModel")[-1]["PrimaryContainer"]
    assert container["Image"] == mirror.replace("cpu-py312", "gpu-py312-cu124")
    assert container["Environment"] == {"SAGEMAKER_MODEL_SERVER_WORKERS": "4"}
    assert aws.given("AddTags")[0]["Tags"] == [{"Key": "team", "Value": "b"}]
    assert (main(ROLLBACK), aws.given("UpdateEndpoint")[-1]["RetainAllVariantProperties"]) == (0, False)


def test_a_rollback_that_fails_says_that_the_bad_version_serves(aws, quick, tiny, capsys):
    assert deploy(tiny) == 0
    aws.instead["UpdateEndpoint"] = lambda real, given: real() if "DeploymentConfig" in given else _refused(real)
    assert (update(tiny, "--max-p99-ms=0.001"), aws.live()) == (1, "intents--2")
    assert "may still be serving. Run: safeserve deploy --name intents --rollback" in capsys.readouterr().err


def test_an_update_keeps_the_settings_that_nothing_replaces(aws, quick, tiny, tmp_path, capsys):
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


def test_resetting_also_drops_the_settings_that_are_variables(aws, quick, tiny):
    assert deploy(tiny, "--workers=3", "--env=SAFESERVE_MAX_TEXTS=9", "--env=TEAM=a") == 0
    assert update(tiny, "--reset-settings") == 0
    model = boto3.client("sagemaker").describe_model(ModelName=aws.live())
    variables = model["PrimaryContainer"]["Environment"]
    names = ("SAGEMAKER_MODEL_SERVER_WORKERS", "SAFESERVE_MAX_TEXTS", "TEAM")
    assert list(map(variables.get, names)) == ["1", None, "a"]


def test_a_fleet_that_has_grown_is_not_shrunk_by_an_update_or_a_rollback(aws, quick, tiny):
    assert (deploy(tiny, *SCALING), update(tiny, *SCALING[1:], "--instance-count=3"), main(ROLLBACK)) == (0, 0, 0)
    assert [each["RetainAllVariantProperties"] for each in aws.given("UpdateEndpoint")] == [True, True]


def test_a_rollback_to_another_type_is_refused_once_the_endpoint_autoscales(aws, quick, tiny, capsys):
    assert (deploy(tiny), update(tiny, "--instance-type=ml.c5.xlarge", *SCALING), main(ROLLBACK)) == (0, 0, 1)
    assert ("autoscales" in capsys.readouterr().err, len(aws.given("UpdateEndpoint"))) == (True, 1)


@pytest.mark.parametrize("failed_before", [False, True])
def test_the_canary_notices_a_version_that_hangs_or_refuses(aws, quick, tiny, failed_before):
    def invoke(real, _):
        if aws._coming["intents"] or (failed_before and aws.live() == "intents"):
            raise refusal("ModelError", "Received client error (429)")
        return real()

    assert deploy(tiny) == 0
    aws.instead["InvokeEndpoint"] = invoke
    assert (update(tiny), aws.live()) == ((0, "intents--2") if failed_before else (1, "intents"))
    assert bool(aws.given("SetAlarmState")) != failed_before
    assert "InvocationModelErrors" in json.dumps(aws.given("PutMetricAlarm"))


def test_serverless_takes_its_limits(aws, quick, tiny):
    assert (deploy(tiny, "--serverless", "--memory-mb=2048"), update(tiny), main(ROLLBACK)) == (0, 0, 0)
    assert variant(aws).keys() == {"VariantName", "ModelName", "ServerlessConfig"}
    assert variant(aws)["ServerlessConfig"] == {"MemorySizeInMB": 2048, "MaxConcurrency": 5}
    assert aws.given("UpdateEndpoint")[0].keys() == {"EndpointName", "EndpointConfigName"}
    kept = stored(aws)
    assert (kept["max_body_bytes"], kept["start_timeout"] < 180, kept["request_timeout"] < 60) == (2**22, True, True)


def test_a_multi_model_endpoint_serves_a_prefix_and_its_teardown_leaves_the_archives(aws, tiny, tmp_path, monkeypatch):
    archive = package(tiny, tmp_path / "m.tar.gz", "--compile=off")
    assert main(["push", archive, f"s3://{BUCKET}/all", "--name=a", "--version=1"]) == 0
    monkeypatch.setattr(check, "climb", lambda _: None)
    pushed, command = aws.keys, ["deploy", f"s3://{BUCKET}/all", "--multi-model", f"--role={ROLE}", "--seconds=0.02"]
    assert (main(command), main([*command, f"--image={OURS}"])) == (1, 0)
    container = aws.given("CreateModel")[0]["PrimaryContainer"]
    assert (container["Mode"], container["ModelDataUrl"]) == ("MultiModel", f"s3://{BUCKET}/all/")
    assert container["Environment"]["SAFESERVE_REQUEST_TIMEOUT"] == "55"
    assert {each["TargetModel"] for each in aws.given("InvokeEndpoint")} == {"a/1/model.tar.gz"}
    assert (main(["teardown", "all"]), aws.everything()) == (0, pushed)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--instance-type=ml.c7g.xlarge", "Arm"),
        ("--instance-type=ml.inf2.xlarge", "accelerator"),
        ("--instance-type=ml.m5.xlarg", "upgrade boto3"),
        ("--instance-type=ml.g7e.2xlarge", "none runs on sm_120"),
        ("--instance-type=ml.g5.xlarge --image=mine:latest", "give --cuda"),
        ("--instance-type=ml.g5.xlarge --image=mine:cu130 --ami=al2-ami-sagemaker-inference-gpu-2", "driver supports"),
        ("--instance-type=ml.p5e.48xlarge --ami=al2-ami-sagemaker-inference-gpu-2", "needs driver 550"),
        ("--instance-type=ml.t2.large --max-instances=2 --target-invocations=9", "burstable"),
        ("--serverless --instance-type=ml.m5.large", "not for a serverless"),
        ("--serverless --max-concurrency=201", "200"),
        ("--memory-mb=2048", "only for a serverless"),
        ("--subnets=subnet-1", "both"),
        ("--bucket=s3://typo", "does not exist"),
        ("--region=eu-west-1", "is in us-east-1"),
        ("--device=cuda", "no GPU"),
        ("--ami=typo", "--ami must be"),
        ("--image=2.3.0", "whole address"),
        ("--update", "no endpoint"),
        ("--rollback", "takes only"),
    ],
)
def test_what_cannot_work_is_refused_before_any_upload(aws, quick, tiny, capsys, flags, cause):
    aws.instead["HeadBucket"] = lambda real, _: real() | {"BucketRegion": "us-east-1"}
    assert (deploy(tiny, *flags.split()), aws.given("PutObject")) == (1, [])
    assert cause in capsys.readouterr().err


def test_a_model_that_the_image_cannot_load_is_refused(aws, tmp_path, capsys):
    folder = models.save_generator(tmp_path / "m", "gemma2")
    assert (deploy(folder, "--dry-run"), deploy(folder, "--image=2.1.0")) == (0, 1)
    assert "transformers 4.37.0, which does not know gemma2" in capsys.readouterr().err
    assert aws.calls == []


def test_a_native_encoder_needs_only_a_cpu_and_a_tokenizer_that_the_old_image_can_read(aws, tmp_path, capsys):
    folder = natives.save(tmp_path / "m", "modernbert", "SequenceClassification")
    assert deploy(folder, "--image=2.1.0", "--dry-run") == 0
    assert deploy(folder, "--image=2.1.0", "--instance-type=ml.g4dn.xlarge") == 1
    assert "does not know modernbert" in capsys.readouterr().err

    described = json.loads((folder / "tokenizer.json").read_text())
    models.edit_json(folder / "tokenizer.json", model=described["model"] | {"ignore_merges": True})
    assert (deploy(folder, "--dry-run"), deploy(folder, "--image=2.1.0")) == (0, 1)
    assert "The tokenizer sets ignore_merges" in capsys.readouterr().err
    assert aws.calls == []
    assert main(["package", str(folder), "-o", str(tmp_path / "model.tar.gz"), "--no-compare"]) == 0
    assert "2.1.0 image cannot follow. The archive needs a newer image." in capsys.readouterr().err


@pytest.mark.old_stack
@pytest.mark.parametrize(("stack", "version"), [("old", "4.37.0"), ("hf", "5.5.3")])
def test_the_listed_model_types_are_those_of_the_real_stacks(stack, version):
    script = "import transformers; print(transformers.__version__, *sorted(transformers.CONFIG_MAPPING.keys()))"
    found = subprocess.check_output([ROOT / f".venv-{stack}/bin/python", "-c", script], text=True).split()
    assert found == [version, *images.model_types()[version]]


def test_a_model_that_cannot_serve_and_a_dry_run_create_nothing(aws, tiny, tmp_path, capsys):
    assert deploy(models.save_classifier(tmp_path / "m", vocab_size=100)) == 1
    aws.instead["*"] = refuse("a dry run calls nothing")
    assert deploy(tiny, "--dry-run", "--instance-type=ml.g5.xlarge", "--image=mine:cu130", *SCALING) == 0
    plan = capsys.readouterr().out
    for word in ("create_endpoint", "gpu-4-1", "put_scaling_policy", "team/safeserve-deployments"):
        assert word in plan
    assert aws.everything() == []


def test_refused_autoscaling_does_not_keep_the_endpoint_running(aws, quick, tiny):
    assert deploy(tiny) == 0
    aws.instead["DescribeScalableTargets"] = refuse("AccessDeniedException")
    assert (main(TEARDOWN), aws.sagemaker.endpoints) == (1, {})


def test_a_failed_deploy_spares_what_another_run_created_meanwhile(aws, quick, tiny, monkeypatch):
    assert deploy(tiny) == 0
    monkeypatch.setattr(rollout, "check_account", lambda *_: None)
    aws.instead["PutObject"] = refuse("AccessDenied")
    assert (deploy(tiny), len(aws.everything())) == (1, 4)


def test_teardown_leaves_what_it_did_not_create(aws):
    key = "safeserve-deployments/intents/model.tar.gz"
    boto3.client("s3").put_object(Bucket=BUCKET, Key=key, Body=b"theirs")
    container = {"Image": "theirs", "ModelDataUrl": f"s3://{BUCKET}/{key}"}
    boto3.client("sagemaker").create_model(ModelName="intents", PrimaryContainer=container, ExecutionRoleArn=ROLE)
    assert (main([*TEARDOWN, f"--bucket={BUCKET}"]), len(aws.everything())) == (0, 2)


@pytest.mark.parametrize(
    ("instance", "image", "cuda", "ami"),
    [
        ("ml.m5.xlarge", "mine:cu130", None, None),
        ("ml.g4dn.xlarge", images.choose("2.1.0", "eu-west-1", True), None, "gpu-2"),
        ("ml.p5en.48xlarge", images.choose("2.1.0", "cn-north-1", True), None, "gpu-3-1"),
        ("ml.g4dn.xlarge", images.choose(None, "eu-west-1", True), None, "gpu-3-1"),
        ("ml.g7e.2xlarge", "pytorch-inference:2.8.0-gpu-py312-cu129-ubuntu22.04", None, "gpu-4-1"),
        ("ml.p5.48xlarge", "mine:latest", "13", "gpu-4-1"),
    ],
)
def test_the_host_image_suits_the_containers_cuda_and_the_instance(instance, image, cuda, ami):
    chosen = instances.choose_ami(instance, image, cuda, None)
    assert (chosen and chosen.partition("inference-")[2]) == ami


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


def test_the_iam_policies_allow_every_call_and_little_else(aws, quick, tiny, tmp_path):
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
