"""The image's entry point, driven through SageMaker's documented sequences; the Dockerfile; and the manifest."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

import harness
import hosts
import models
import sagemaker_side
from answers import assert_right
from fake_aws import package
from paths import ROOT

TEXTS = models.texts(50)
MANIFEST = ROOT / "docs/kubernetes.yaml"
on_both_servers = pytest.mark.parametrize("java", [True, False], ids=["torchserve", "builtin"])


@on_both_servers
def test_start_ping_invoke_batch_transform_and_sigterm(tiny, tmp_path, java):
    archive = package(tiny, tmp_path / "model.tar.gz", "--compile=off")
    env = {"SAGEMAKER_BATCH": "true", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "20", "SAGEMAKER_SAFE_PORT_RANGE": "19000-19099"}
    with sagemaker_side.started(tmp_path, archive, java, **env) as container:
        assert_right(tiny, "my card", container.invoke({"inputs": "my card"}).json()[0])  # the first ping was true
        hosts.assert_serves(container.server, tiny)
        [described] = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["template"]["spec"]["containers"]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container.call(described[probe]["httpGet"]["path"]).status == 200
        listening = [
            each.laddr
            for one in container.server.family()
            for each in one.net_connections()
            if each.status == psutil.CONN_LISTEN
        ]
        others = {port for host, port in listening if host.endswith("127.0.0.1")} - {container.server.port}
        assert others <= set(range(19000, 19100))

        warned = container.invoke(b"id,inputs\n1,my card\n\n2,is late\n", Content_Type="text/csv")
        assert "line" in warned.headers["X-Amzn-SageMaker-Custom-Attributes"]

        texts = [text + " please" * 40 for text in TEXTS] * 80
        replies = container.transform([json.dumps({"inputs": text}).encode() + b"\n" for text in texts], megabytes=1)
        assert len(replies) > 1
        for text, line in zip(texts, b"".join(each.body for each in replies).splitlines(), strict=True):
            assert_right(tiny, text, json.loads(line))
        assert container.stop() == 0


@on_both_servers
def test_a_stream_outlasts_a_plain_requests_limit_and_a_sigterm(tmp_path, java):
    folder = models.save_generator(tmp_path / "m", "gpt2", max_position_embeddings=2048)
    archive = package(folder, tmp_path / "model.tar.gz", "--compile=off", "--request-timeout=1", "--stream-timeout=470")
    body = {"inputs": "a", "parameters": {"min_new_tokens": 1500, "max_new_tokens": 1500, "no_repeat_ngram_size": 4}}
    with sagemaker_side.started(tmp_path, archive, java) as container, ThreadPoolExecutor() as pool:
        late = container.invoke(body | {"inputs": ["a"] * 64})
        assert (late.status, "request_timeout" in late.json()["error"]) == (504, True)
        streams = [pool.submit(container.invoke, body | {"stream": True}) for _ in range(2)]
        harness.wait_for(lambda: container.server.status()["open_requests"] == 2, 30, "the streams")
        assert container.stop() == 0
        for stream in streams:
            events = [json.loads(each[5:]) for each in stream.result().body.splitlines() if each.startswith(b"data:")]
            assert (len(events), events[-1]["details"]["finish_reason"]) == (1500, "length")


def test_a_multi_model_endpoint_loads_evicts_and_reloads(tiny, tmp_path):
    folders = [tiny, models.save_classifier(tmp_path / "other", id2label={0: "x", 1: "y"})]
    archives = [tmp_path / f"{place}.tar.gz" for place in range(2)]
    for folder, archive in zip(folders, archives, strict=True):
        package(folder, archive, "--compile=off")
    with sagemaker_side.started(tmp_path, None, True, "--memory-limit=700MB") as container:
        for place in (0, 0, 1, 0):
            assert_right(
                folders[place], "my card", container.invoke_model(archives[place], {"inputs": "my card"}).json()[0]
            )
        assert container.evictions == 2
        assert container.stop() == 0


def test_hadolint_passes_the_dockerfile():
    done = subprocess.run([harness.BIN / "hadolint", ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(("name", "count"), [("kubernetes.yaml", 3), ("kubernetes-builtin.yaml", 5)])
def test_the_manifest_fits_kubernetes_schema_and_is_unprivileged(name, count):
    path = ROOT / "docs" / name
    done = subprocess.run([harness.BIN / "kubernetes-validate", "--strict", path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("passed for resource")) == (0, count), done
    [deployment] = [each for each in yaml.safe_load_all(path.read_text()) if each["kind"] == "Deployment"]
    pod = deployment["spec"]["template"]["spec"]
    assert pod["securityContext"].items() >= {"runAsNonRoot": True, "runAsUser": 1000}.items()
