"""MMS, SageMaker's toolkits on today's stack, and a large body through the container's entry point."""

import contextlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

import harness
import hosts
import models
from answers import assert_right
from harness import free_port
from paths import ROOT
from safeserve.cli.main import main

TEXTS = models.texts(50)


@pytest.fixture(scope="module")
def mms(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("mms")
    assert main(["package", "--no-compare", str(tiny), "-o", str(home / "my-model.mar")]) == 0
    with harness.safeserve(home / "my-model.mar", home, "--server=mms", "--compile=off") as server:
        harness.wait_for(lambda: server.get("/ping").status or server.process.poll(), 300, "the port")
        assert server.process.poll() is None, server.log
        assert server.find("safeserve-eager")
        yield server


@pytest.fixture(scope="module")
def container(tiny, tmp_path_factory):
    home, port = tmp_path_factory.mktemp("container"), free_port()
    hosts.unpacked(tiny, home, "--compile=off")
    env = {"SAGEMAKER_BASE_DIR": str(home), "SAGEMAKER_BIND_TO_PORT": str(port), "PATH": f"{harness.BIN}:/usr/bin:/bin"}
    env |= {"SAGEMAKER_BATCH": "true", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "20"}
    with harness.Server([ROOT / "scripts/container", "serve", "--bind=127.0.0.1"], port, home, env) as server:
        server.wait()
        yield server


def test_the_same_answers_and_errors(mms, tiny):
    hosts.assert_serves(mms, tiny)


def test_mms_takes_five_thousand_mixed_requests_without_a_5xx_or_a_restart(mms, tiny):
    kinds = [
        (lambda text: {"inputs": text}, {}, 200),
        (lambda _: {"inputs": []}, {}, 200),
        (lambda _: {"inputs": []}, {}, 200),
        (lambda text: {"inputs": text}, {"Accept": "text/csv"}, 200),
        (lambda text: {"inputs": text}, {"Accept": "application/jsonlines"}, 200),
        (lambda _: b"inputs\n\n", {"Content-Type": "text/csv"}, 200),  # with a warning
        (lambda _: b'{"inputs": ', {}, 400),
        (lambda _: b"\xff\xfa\xfb", {"Content-Type": "text/plain"}, 400),
        (lambda _: {"inputs": "\ud83d"}, {}, 200),
        (lambda _: {"inputs": None}, {}, 400),
    ]

    def client(first):
        with contextlib.closing(harness.Client(mms.port)) as connection:
            for turn in range(first, 5000, 16):
                (make, headers, status), text = kinds[turn % len(kinds)], TEXTS[turn % len(TEXTS)]
                reply = connection.post(make(text), "/predictions/my-model", headers)
                assert reply.status == status, reply
                if turn % len(kinds) == 0:
                    answers.append((text, reply.json()[0]))

    before, answers = mms.status(), []
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))
    after = mms.status()
    assert (after["engine_pid"], after["requests"]) == (before["engine_pid"], before["requests"] + 5000)
    for text, answer in answers:
        assert_right(tiny, text, answer)


@pytest.mark.parametrize(("host", "name"), [("mms", "my-model"), ("container", "model")])
def test_boto3s_runtime_client_invokes_it(request, host, name, tiny):
    url = f"http://127.0.0.1:{request.getfixturevalue(host).port}/predictions/{name}/v1"
    runtime = boto3.client("sagemaker-runtime", endpoint_url=url)
    reply = runtime.invoke_endpoint(EndpointName="any", Body='{"inputs": "my card"}', ContentType="application/json")
    assert_right(tiny, "my card", json.load(reply["Body"])[0])


def test_a_batch_transforms_body_gets_a_line_for_each_line(container, tiny):
    texts = [text + " please" * 40 for text in TEXTS] * 380
    body = "".join(json.dumps({"inputs": text}) + "\n" for text in texts).encode()
    assert len(body) > 6_553_500  # more than the default, as SAGEMAKER_MAX_PAYLOAD_IN_MB allows
    reply = container.post(body, headers={"Content-Type": "application/jsonlines", "Accept": "application/jsonlines"})
    for text, line in zip(texts, reply.body.splitlines(), strict=True):
        assert_right(tiny, text, json.loads(line))


def test_mms_keeps_management_private(mms):
    hosts.assert_no_port_manages_models(mms, "my-model")


@pytest.mark.slow
def test_on_mms_a_generator_answers_and_says_that_it_cannot_stream(tmp_path):
    folder = models.save_generator(tmp_path / "m", "gpt2")
    with harness.safeserve(folder, tmp_path, "--server=mms", "--compile=off") as server:
        server.wait()
        [answer] = server.post({"inputs": "a", "max_new_tokens": 5, "details": True}).json()
        ids = [token["id"] for token in answer["details"]["tokens"]]
        models.Reference(folder).compare("a", ids, answer["generated_text"][1:], max_new_tokens=5)
        refused = server.post({"inputs": "a", "stream": True})
        assert (refused.status, "cannot stream" in refused.json()["error"]) == (400, True)


def test_plain_mms_serves_the_same_mar_with_the_users_hooks(demo, tmp_path):
    folder, port = shutil.copytree(demo, tmp_path / "demo"), free_port()
    (folder / "code").mkdir()
    (folder / "code/inference.py").write_text(hosts.HOOKS)
    assert main(["package", "--no-compare", str(folder), "-o", str(tmp_path / "store/demo.mar"), "--compile=off"]) == 0
    (tmp_path / "config.properties").write_text(harness.port_properties(port) + "default_workers_per_model=1\n")
    command = [
        harness.BIN / "multi-model-server",
        "--start",
        "--foreground",
        "--model-store=store",
        "--models=demo.mar",
    ]
    with harness.Server(command, port, tmp_path, {"TMPDIR": str(tmp_path), "TEMP": str(tmp_path)}) as server:
        hosts.assert_hooks_apply(server, "POLICY")


@pytest.mark.slow
def test_the_handler_is_a_handler_service_for_start_model_server_and_honours_hf_model_id(tmp_path):
    (tmp_path / "model").mkdir()
    env = {"HF_MODEL_ID": models.SST2, "HF_TASK": "sentiment-analysis", "SAFESERVE_COMPILE": "off"}
    with hosts.toolkit("safeserve.handler:handle", tmp_path, **env) as server:
        hosts.assert_serves(server, models.downloaded(models.SST2))


@pytest.mark.slow
def test_the_pytorch_toolkit_serves_the_tar_with_no_pickle_in_it(demo, tmp_path):
    assert not list(hosts.unpacked(demo, tmp_path, "--compile=off").rglob("*.pkl"))
    # Apart from our environment, since it brings its own sagemaker_inference.
    install = ["install", "-q", "--no-deps", "--target", tmp_path / "toolkit", "sagemaker-pytorch-inference==2.0.25"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    env = {"SAGEMAKER_TS_BATCH_SIZE": "4", "SAGEMAKER_TS_MAX_BATCH_DELAY": "100", "HF_HUB_OFFLINE": "1"}
    with hosts.toolkit("pytorch", tmp_path, PYTHONPATH=str(tmp_path / "toolkit"), **env) as server:
        hosts.assert_serves(server, demo)
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(server.post, [{"inputs": "a"}, {"inputs": None}] * 4)
        assert [reply.status for reply in replies] == [200, 400] * 4
