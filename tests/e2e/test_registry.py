"""push, versions and loadtest, against moto."""

import hashlib
import json
import socket
from urllib.parse import urlencode, urlsplit

import boto3
import pytest

import harness
import hosts
import models
from answers import assert_right
from fake_aws import BUCKET, ROLE, package
from safeserve.archives import registry
from safeserve.cli.main import main


def test_push_keeps_a_version_as_it_is_and_adds_it_to_a_group_once(aws, tiny, tmp_path, capsys):
    archive = package(tiny, tmp_path / "model.tar.gz")
    command = ["push", archive, "s3://my-bucket/team", "--name=intents", "--version=3", "--group=intents"]
    assert (main(command), main(command)) == (0, 0)
    s3, key = boto3.client("s3"), "team/intents/3/model.tar.gz"
    stored = s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    assert stored == (tmp_path / "model.tar.gz").read_bytes()
    line = s3.get_object(Bucket=BUCKET, Key=f"{key}.sha256")["Body"].read().decode()
    assert line == f"{hashlib.sha256(stored).hexdigest()}  model.tar.gz\n"
    [listed] = boto3.client("sagemaker").list_model_packages(ModelPackageGroupName="intents")["ModelPackageSummaryList"]
    assert capsys.readouterr().out.splitlines()[-2:] == [f"s3://my-bucket/{key}", listed["ModelPackageArn"]]
    package(tiny, archive, "--compile=off")
    assert main(command) == 1
    assert s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() == stored


def test_a_pushed_archive_is_served_from_s3_if_its_checksum_holds(aws, tiny, tmp_path, capsys):
    archive = package(tiny, tmp_path / "model.tar.gz", "--model-version=3", "--compile=off")
    assert main(["push", archive, "s3://my-bucket", "--name=intents"]) == 0
    url = capsys.readouterr().out.splitlines()[-1]
    with harness.safeserve(url, tmp_path) as server:
        assert server.wait()["model_version"] == "3"
        assert_right(tiny, "my card", server.post({"inputs": "my card"}).json()[0])
    package(tiny, archive, "--model-version=4")
    boto3.client("s3").upload_file(archive, BUCKET, url.removeprefix("s3://my-bucket/"))
    for address, cause in (
        (url, "was pushed with"),
        ("s3://my-bucket/other.mar", "does not exist"),
        ("s3://my-bucket", "push"),
    ):
        assert main(["check", address]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_torchserve_registers_a_pushed_mar_and_moves_to_a_new_version_under_load(aws, tiny, tmp_path, capsys):
    def register(model, version):
        archive = package(model, tmp_path / "intents.mar", f"--model-version={version}", "--compile=off")
        assert main(["push", archive, BUCKET, "--presign"]) == 0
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


def test_of_two_pushes_of_one_version_only_the_first_wins(aws, tiny, tmp_path, capsys):
    first, second = (package(tiny, tmp_path / f"{n}.tar.gz", "--compile=off", f"--threads={n}") for n in (1, 2))
    target, codes = [f"s3://{BUCKET}", "--name=intents", "--version=1"], []

    def the_other_push_comes_between(real, _):
        del aws.instead["PutObject"]
        codes.append(main(["push", first, *target]))
        return real()

    aws.instead["PutObject"] = the_other_push_comes_between
    codes.append(main(["push", second, *target]))
    assert (codes, "a version never changes" in capsys.readouterr().err) == ([0, 1], True)
    stored = boto3.client("s3").get_object(Bucket=BUCKET, Key="intents/1/model.tar.gz")["Body"].read()
    assert stored == (tmp_path / "1.tar.gz").read_bytes()


def test_versions_lists_what_was_pushed_and_each_address_can_be_evaluated_and_deployed(aws, tiny, tmp_path, capsys):
    archive = package(tiny, tmp_path / "m.tar.gz", "--compile=off")
    for name, version in (("intents", "1"), ("intents", "2"), ("intents-old", "1")):
        assert main(["push", archive, f"s3://{BUCKET}/models", f"--name={name}", f"--version={version}"]) == 0
    capsys.readouterr()
    assert main(["versions", f"s3://{BUCKET}/models/intents", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [(each["name"], each["version"]) for each in listed] == [("intents", "1"), ("intents", "2")]
    assert listed[1]["sha256"] == hashlib.sha256((tmp_path / "m.tar.gz").read_bytes()).hexdigest()
    assert main(["versions", f"s3://{BUCKET}/typo"]) == 1

    (rows := tmp_path / "rows.csv").write_text("text,label\nmy card,card\na fee,refund\n")
    assert main(["eval", listed[1]["address"], str(rows), "--json"]) == 0
    assert "accuracy" in json.loads(capsys.readouterr().out)
    assert main(["deploy", listed[1]["address"], f"--role={ROLE}", f"--bucket={BUCKET}", "--dry-run"]) == 0
    assert '"EndpointName": "intents"' in capsys.readouterr().out


def test_a_presigned_url_names_the_buckets_own_region(aws, tiny, tmp_path, capsys, monkeypatch):
    archive = package(tiny, tmp_path / "m.mar", "--compile=off")
    monkeypatch.setattr(registry, "upload", lambda *_: True)
    aws.instead["*"] = lambda *_: {"BucketRegion": "eu-south-2"}  # So no call leaves this process.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert main(["push", archive, BUCKET, "--presign"]) == 0
    url = urlsplit(capsys.readouterr().out.splitlines()[-1])
    assert (url.netloc, "eu-south-2%2Fs3" in url.query) == (f"{BUCKET}.s3.eu-south-2.amazonaws.com", True)
