"""deploy and teardown, against moto. botocore checks each call against its API model as it sends it."""

import contextlib
import re
import signal
import tarfile
import threading

import boto3
import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from fake_aws import (
    BUCKET,
    ROLE,
    ROLLBACK,
    SCALING,
    TEARDOWN,
    deploy,
    package,
    refusal,
    refuse,
    stored,
    update,
    variant,
)
from safeserve.cli import check, rollout
from safeserve.cli.main import main

OURS = "123456789012.dkr.ecr.us-east-1.amazonaws.com/safeserve:cpu"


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
def test_a_deploy_that_fails_leaves_nothing_behind(aws, quick_deploy, tiny, operation, failure, flags, code):
    aws.instead[operation] = failure
    assert deploy(tiny, *SCALING, *flags) == code
    assert aws.everything() == []


def test_passing_errors_do_not_cost_a_healthy_endpoint(aws, quick_deploy, tiny):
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
    aws, quick_deploy, tiny, capsys, command, fault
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


def test_serverless_takes_its_limits(aws, quick_deploy, tiny):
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


def test_refused_autoscaling_does_not_keep_the_endpoint_running(aws, quick_deploy, tiny):
    assert deploy(tiny) == 0
    aws.instead["DescribeScalableTargets"] = refuse("AccessDeniedException")
    assert (main(TEARDOWN), aws.sagemaker.endpoints) == (1, {})


def test_a_failed_deploy_spares_what_another_run_created_meanwhile(aws, quick_deploy, tiny, monkeypatch):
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
