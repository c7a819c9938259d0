"""What the plain install holds, what its commands do, and how it names an extra that it lacks."""

import csv
import json
import os
import shlex
import shutil
import signal

import joblib
import numpy as np
import pytest
import tomllib
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.ensemble import RandomForestClassifier

import drivers
import generators
import harness
import hosts
import installs
import models
import natives
import safeserve
from answers import assert_all_right, assert_right
from paths import ROOT
from safeserve.core import extras

TEXTS = models.texts(20)


@pytest.fixture(scope="module")
def plain(shared_folder):
    return installs.installed(shared_folder, "wheel")


def test_it_is_small_and_has_nothing_heavy(plain):
    names = {each["name"].lower() for each in json.loads(plain.must_run("pip", "list", "--format=json"))}
    assert not names & {"torch", "torchserve", "scikit-learn", "scipy", "pyarrow", "matplotlib", "ziglang"}
    files = [path for path in (plain.home / "venv/lib").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(path.stat().st_size for path in files) < 250e6


def test_the_errors_list_the_packages_that_each_extra_has():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert declared.pop("all") == [f"safeserve[{','.join(declared)}]"]
    assert declared == {name: list(packages) for name, packages in extras.PACKAGES.items()}


def test_setfit_serves_with_hooks_and_a_metrics_port(plain, demo, tmp_path):
    folder, port = shutil.copytree(demo, tmp_path / "m"), harness.free_port()
    with plain.serve(tmp_path, folder, "--metrics-port", port) as server:
        hosts.assert_serves(server, demo)
        assert [server.status()[key] for key in ("mode", "precision", "proof")] == ["native", "int16", "numpy"]
        label = server.post({"inputs": "How to create policy?"}).json()[0]["label"]
        metrics = harness.Client(port)
        assert b"safeserve_requests_total" in metrics.send("GET", "/metrics").body
        assert metrics.post({"inputs": "a"}, "/invocations").status == 404
        metrics.close()
        assert "torch" not in server.log.lower()
    (folder / "code").mkdir()
    (folder / "code/hooks.py").write_text(hosts.HOOKS)
    with plain.serve(tmp_path, folder) as server:
        hosts.assert_hooks_apply(server, label)


def test_numpy_answers_what_the_kernels_crash_on_even_with_no_cache(plain, demo, tmp_path):
    with plain.serve(tmp_path, demo, "--cache-dir=/proc/none") as server:
        os.kill(server.wait()["engine_pid"], signal.SIGKILL)
        os.kill(engine := server.wait(restarts=1, mode="native")["engine_pid"], signal.SIGSTOP)
        with harness.load(server.port, 1, TEXTS) as calls:
            server.wait(open_requests=1)
            for number in (signal.SIGSEGV, signal.SIGCONT):
                os.kill(engine, number)
            status = server.wait(mode="eager", settled=True)
        assert_all_right(demo, calls)
    assert [each["outcome"] for each in status["attempts"]] == ["dropped", "skipped", "skipped", "passed"]
    assert (status["proof"], "the extra `torch`" in status["attempts"][1]["remedy"]) == ("numpy", True)


def test_hub_models_embed_rerank_and_chat_as_their_libraries_do(plain, tmp_path):
    reranker, chat = "cross-encoder/ms-marco-MiniLM-L6-v2", [{"role": "user", "content": "Name a colour."}]
    folders = [models.downloaded(each) for each in (models.MINILM, reranker, models.SMOLLM)]
    with plain.serve(tmp_path, *(f"{name}={each}" for name, each in zip("abc", folders, strict=True))) as server:
        vectors = SentenceTransformer(str(folders[0]), device="cpu").encode(TEXTS)
        scores = CrossEncoder(str(folders[1]), device="cpu").predict([("my card", text) for text in TEXTS])
        writer = transformers.pipeline("text-generation", str(folders[2]), device="cpu", dtype=torch.float32)
        [written] = writer(chat, max_new_tokens=12, do_sample=False)
        harness.wait_for(lambda: server.get("/ping").status == 200, 120, "the port")
        assert (np.array(server.post({"inputs": TEXTS}, "/predictions/a").json()) * vectors).sum(axis=1).min() > 0.9999
        ranked = server.post({"query": "my card", "texts": TEXTS, "raw_scores": True}, "/predictions/b").json()
        np.testing.assert_allclose(
            [each["score"] for each in ranked], scores[[each["index"] for each in ranked]], atol=0.02
        )
        reply = server.post(
            {"model": "c", "messages": chat, "max_tokens": 12, "temperature": 0}, "/v1/chat/completions"
        )
        assert reply.json()["choices"][0]["message"]["content"] == written["generated_text"][-1]["content"]


def test_load_predict_check_doctor_explain_and_properties(plain, demo, tmp_path):
    program = f"import json, safeserve; print(json.dumps(safeserve.load({str(demo)!r}).predict({TEXTS[0]!r})))"
    assert_right(demo, TEXTS[0], json.loads(plain.must_run("python", "-c", program))[0])

    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    plain.must_run("safeserve", "predict", demo, "in.jsonl", "-o", "out.csv", cwd=tmp_path)
    plain.must_run("safeserve", "predict", demo, "out.csv", "-o", "out.jsonl", cwd=tmp_path)
    for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines()):
        assert_right(demo, row["text"], {"label": row["label"], "score": float(row["score"])})
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == len(TEXTS)

    checked = json.loads(plain.must_run("safeserve", "check", demo, "--json"))
    assert (checked["mode"], checked["proof"], checked["comparison"]["compared"]) == ("native", "numpy", [])
    modes = json.loads(plain.must_run("safeserve", "doctor", "--json"))["modes"]
    assert [each["mode"] for each in modes if each["works"]] == ["native", "eager"]
    (tmp_path / "log").write_text("RuntimeError: Triton Error [CUDA]: device kernel image is invalid\n")
    assert "ptxas" in plain.must_run("safeserve", "explain", tmp_path / "log")
    assert plain.must_run("safeserve", "properties") == (ROOT / "config.properties").read_text()


def test_its_archive_is_proven_on_the_stock_model_where_there_is_torch_and_the_reverse(plain, demo, archive, tmp_path):
    plain.must_run("safeserve", "package", demo, "-o", tmp_path / "m.mar")
    with safeserve.load(
        tmp_path / "m.mar", cache_dir=tmp_path / "cache", compile="native", wait_for_compile=True
    ) as model:
        assert (model.status()["mode"], model.status()["proof"]) == ("native", "stock")
        assert_right(demo, TEXTS[0], model.predict(TEXTS[0])[0])
    for made, proof in ((tmp_path / "m.mar", "numpy"), (archive, "stock")):
        assert json.loads(plain.must_run("safeserve", "check", made, "--json"))["proof"] == proof


def _pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _with_a_forest(folder):
    natives.with_pooling(folder)
    joblib.dump(RandomForestClassifier(2).fit(np.eye(32), [0, 1] * 16), folder / "model_head.pkl")


def _in_config(**changes):
    return lambda folder: (path := folder / "config.json").write_text(
        json.dumps(json.loads(path.read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("change", "arguments", "extra"),
    [
        (_pickled, "serve m", "torch"),
        (_in_config(hidden_act="mish"), "check m", "torch"),
        (_with_a_forest, "check m", "sklearn"),
        (str, "check m --precision bfloat16", "torch"),
        (str, "check m --device cuda", "torch"),
        (str, "package m -o m.mar --compiled", "torch"),
        (str, "serve m --server torchserve", "torchserve"),
        (str, "serve m --server mms", "mms"),
        (str, "eval m in.csv", "files"),
        (str, "calibrate m in.csv", "files"),
        (str, "predict m in.csv -o out.parquet", "files"),
        (str, "predict m in.csv -o out.csv --ray auto", "ray"),
        (str, "versions s3://bucket/m", "aws"),
    ],
)
def test_what_needs_an_extra_names_it_in_one_line(plain, tmp_path, change, arguments, extra):
    change(natives.save(tmp_path / "m", "bert", ""))
    (tmp_path / "in.csv").write_text("text,label\nmy card,a\n")
    port = [f"--port={harness.free_port()}"] * arguments.startswith("serve")
    done = plain.run("safeserve", *arguments.split(), *port, cwd=tmp_path)
    [line] = [each for each in done.stderr.splitlines() if "extra" in each]
    assert (done.returncode, f"the extra `{extra}`" in line) == (1, True), done.stderr
    python, *command = shlex.split(line.partition("Run: ")[2])
    assert python.startswith(str(plain.home / "venv/bin/python"))
    assert command == ["-m", "pip", "install", *extras.PACKAGES[extra]]


def test_that_line_mends_it(shared_folder, tmp_path):
    """In the install from a git URL, whose source is gone. pip puts the packages where only this test finds them."""
    install, own = installs.installed(shared_folder, "git"), str(tmp_path / "packages")
    _with_a_forest(natives.save(tmp_path / "m", "bert", ""))
    line = install.run("safeserve", "check", tmp_path / "m").stderr.partition("Run: ")[2].strip()
    install.must_run(*shlex.split(line), PIP_TARGET=own, PIP_CONSTRAINT=str(install.home / "tested.txt"))
    assert "native" in install.must_run("safeserve", "check", tmp_path / "m", PYTHONPATH=own)


def test_a_gpu_is_not_left_idle_in_silence(plain, tiny, tmp_path):
    env = drivers.fake_driver(tmp_path, 75, "535.1", 12020)
    done = plain.run("safeserve", "check", tiny, **env)
    assert (done.returncode, "GPU" in done.stderr, "the extra `torch`" in done.stderr) == (1, True, True)
    assert plain.run("safeserve", "doctor", **env).returncode == 1
    plain.must_run("safeserve", "check", tiny, "--device=cpu", **env)


@pytest.mark.parametrize("generates", [False, True])
def test_no_archive_is_made_of_a_model_that_lacks_a_weight(plain, tmp_path, generates):
    folder = generators.save_native(tmp_path / "m", "llama") if generates else natives.save(tmp_path / "m", "llama", "")
    path = folder / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if "1.mlp.up" not in name}, path)
    done = plain.run("safeserve", "package", "m", "-o", "m.mar", cwd=tmp_path)
    assert (done.returncode, "up_proj" in done.stderr, (tmp_path / "m.mar").exists()) == (1, True, False)


@pytest.mark.parametrize(("call", "extra"), [("safeserve.compile(None)", "torch"), ("import safeserve.ray", "ray")])
def test_a_call_from_python_names_its_extra_too(plain, call, extra):
    program = f"import safeserve\ntry: {call}\nexcept safeserve.FatalError as error: print(error)"
    assert f"the extra `{extra}`" in plain.must_run("python", "-c", program)
