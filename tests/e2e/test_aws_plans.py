"""What deploy chooses or refuses before it creates anything."""

import json
import subprocess

import pytest

import models
import natives
from fake_aws import SCALING, deploy, refuse
from paths import ROOT
from safeserve.aws import images, instances
from safeserve.cli.main import main


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--instance-type=ml.c7g.xlarge", "Arm"),
        ("--instance-type=ml.m6g.large --image=mine:slim-amd64", "linux/arm64"),
        ("--instance-type=ml.m5.large --image=mine:slim-arm64", "linux/amd64"),
        ("--serverless --image=mine:slim-arm64", "linux/amd64"),
        ("--instance-type=ml.g5.xlarge --image=mine:slim", "no torch"),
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
def test_what_cannot_work_is_refused_before_any_upload(aws, quick_deploy, tiny, capsys, flags, cause):
    aws.instead["HeadBucket"] = lambda real, _: real() | {"BucketRegion": "us-east-1"}
    assert (deploy(tiny, *flags.split()), aws.given("PutObject")) == (1, [])
    assert cause in capsys.readouterr().err


def test_a_model_that_the_image_cannot_load_is_refused(aws, tmp_path, capsys):
    folder = models.save_generator(tmp_path / "m", "gemma2")
    assert (deploy(folder, "--dry-run"), deploy(folder, "--image=2.1.0")) == (0, 1)
    assert "transformers 4.37.0, which does not know gemma2" in capsys.readouterr().err
    assert aws.calls == []


def test_the_slim_image_takes_a_native_model_to_graviton_and_refuses_another(aws, quick_deploy, tiny, tmp_path, capsys):
    flags = ["--image=mine:slim-arm64", "--instance-type=ml.c7g.xlarge"]
    assert (deploy(models.save_generator(tmp_path / "m", "gemma2"), *flags), aws.calls) == (1, [])
    assert "has only the mode native" in capsys.readouterr().err
    assert deploy(tiny, *flags) == 0
    [variant] = aws.given("CreateEndpointConfig")[0]["ProductionVariants"]
    assert (variant["InstanceType"], "InferenceAmiVersion" in variant) == ("ml.c7g.xlarge", False)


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
