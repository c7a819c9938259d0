"""`predict`, `eval` and `calibrate`, and `predict` on a real local Ray."""

import contextlib
import csv
import functools
import json
import os
import secrets
import shutil
import socket
import subprocess

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import builtin
import harness
import models
import safeserve
from answers import assert_right, reference_for
from harness import free_port
from local import Local


def command(*arguments):
    return [harness.BIN / "safeserve", *map(str, arguments)]


def run(*arguments, code=0):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=600)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    return done


def save(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def chunks_in(output):
    partial = output.with_name(output.name + ".partial")
    return partial.read_bytes().count(b"\n") - 1 if partial.exists() else 0


@pytest.fixture(scope="module")
def labelled(tiny, tmp_path_factory):
    """A large file, and what one undisturbed run makes of it."""
    home = tmp_path_factory.mktemp("labelled")
    source = save(home / "in.csv", [("id", "text"), *enumerate(models.texts(30_000))])
    run("predict", tiny, source, "-o", home / "out.csv")
    return source, (home / "out.csv").read_bytes()


def test_every_row_comes_out_with_a_label_or_a_reason(tiny, labelled, tmp_path):
    texts = ["my card", "", "late " * 100, 'why,\n"me"', "  "]
    source = save(
        tmp_path / "in.csv", [("id", "Body", "label"), *((f"00{at}", text, "x") for at, text in enumerate(texts))]
    )
    assert "--text-column" in run("predict", tiny, source, "-o", tmp_path / "out.csv", code=1).stderr
    assert list(tmp_path.iterdir()) == [source]
    flags = ("--text-column", "body", "--truncate", "false", "--threshold", 1)
    assert "without an answer: 3" in run("predict", tiny, source, "-o", tmp_path / "out.csv", *flags).stderr
    rows = read(tmp_path / "out.csv")
    assert [{name: row[name] for name in ("id", "Body", "label")} for row in rows] == read(source)
    assert [row["error"].split(" ")[-1] if at != 2 else row["error"][:12] for at, row in enumerate(rows)] == [
        "",
        "empty",
        "the text has",
        "",
        "empty",
    ]
    assert [row["unsure"] for row in rows] == ["true", "", "", "true", ""]
    for row in (rows[0], rows[3]):
        assert_right(tiny, row["Body"], {"label": row["predicted_label"], "score": float(row["score"])})


def test_the_input_is_never_overwritten(tiny, tmp_path):
    source = save(tmp_path / "in.csv", [["text"], ["a"]])
    (tmp_path / "link.csv").symlink_to(source)
    os.link(source, tmp_path / "hard.csv")
    for name in ("in.csv", "link.csv", "hard.csv"):
        assert "never overwritten" in run("predict", tiny, source, "-o", tmp_path / name, code=1).stderr
    assert read(source) == [{"text": "a"}]


def test_a_run_that_is_killed_twice_writes_the_same_bytes(tiny, labelled, tmp_path):
    (source, expected), output = labelled, tmp_path / "out.csv"
    for chunks in (3, 12):
        with subprocess.Popen(
            command("predict", tiny, source, "-o", output), env=os.environ | {"TMPDIR": str(tmp_path)}
        ) as process:
            harness.wait_for(lambda least=chunks: chunks_in(output) >= least, 300, "some chunks")
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        harness.wait_for(lambda left=family: not harness.alive(left), 10, "the engines to end")
        assert not output.exists()
    assert (
        "another file, model or options" in run("predict", tiny, source, "-o", output, "-p", "top_k=2", code=1).stderr
    )
    assert "resuming after" in run("predict", tiny, source, "-o", output).stderr
    assert output.read_bytes() == expected
    assert list(tmp_path.glob("out*")) == [output]


@pytest.mark.parametrize(
    ("head", "column", "row"),
    [
        ("", "embedding", {"text": "my card"}),
        ("TokenClassification", "entities", {"text": "my card"}),
        ("MaskedLM", "candidates", {"text": "my [MASK]"}),
        ("QuestionAnswering", "answer", {"question": "where?", "context": "my card is late"}),
    ],
)
def test_other_tasks_add_their_own_columns(tmp_path, head, column, row):
    folder = models.save_classifier(tmp_path / "model", head=head, id2label={0: "A", 1: "B"})
    (tmp_path / "in.jsonl").write_text(json.dumps(row) + "\n{}\n")
    run(
        "predict",
        folder,
        tmp_path / "in.jsonl",
        "-o",
        tmp_path / "out.parquet",
        "--compile",
        "off",
        "--precision",
        "fp32",
    )
    found, empty = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (found["error"], empty["error"].endswith("is empty")) == (None, True)
    assert np.isnan(empty[column]).all() if column == "embedding" else empty[column] is None
    if column == "embedding":
        np.testing.assert_allclose(found[column], Local(folder, profile="hub")({"inputs": "my card"}), atol=1e-5)
    elif column == "answer":
        assert found[column] == Local(folder)({"inputs": row})["answer"]
    else:
        expected = Local(folder)({"inputs": row["text"]})
        assert json.loads(found[column]) == [pytest.approx(each, abs=1e-5) for each in expected]


def test_a_multi_label_model_has_a_column_for_each_label_and_can_be_measured(tmp_path):
    folder, texts = tmp_path / "model", models.texts(120)
    model = models.save_setfit(folder, OneVsRestClassifier(LogisticRegression()), "multi")
    truth = [";".join(np.array(models.LABELS)[row == 1]) for row in np.asarray(model.predict(texts))]
    source = save(tmp_path / "in.csv", [("text", "label"), *zip(texts, truth, strict=True)])
    run("predict", folder, source, "-o", tmp_path / "out.csv")
    rows = read(tmp_path / "out.csv")
    assert [";".join(json.loads(row["labels"])) for row in rows] == truth
    scores = [[float(row[label]) for label in models.LABELS] for row in rows]
    np.testing.assert_allclose(scores, model.predict_proba(texts), atol=1e-4)
    assert json.loads(run("eval", folder, source, "--json").stdout)["accuracy"] == 1
    assert "Leave it out" in run("calibrate", folder, source, "--accuracy", 0.9, code=1).stderr


def test_eval_and_calibrate_on_rows_whose_truth_is_known(tiny, labelled, tmp_path):
    folder, texts = shutil.copytree(tiny, tmp_path / "model"), list(dict.fromkeys(models.texts(300)))[:200]
    scores = [reference_for(tiny)(text) for text in texts]
    # The model is wrong on the 40 rows of which it is least sure.
    unsure = sorted(range(200), key=lambda row: max(scores[row].values()))[:40]
    truth = [(min if row in unsure else max)(each, key=each.get) for row, each in enumerate(scores)]
    written = [f" {label.upper()}" for label in truth[:-1]] + ["<img src=x>"]
    source = save(
        tmp_path / "in.csv", [("text", "Category"), *zip(texts, written, strict=True), ("", "card"), ("a", "")]
    )
    figures = json.loads(
        run("eval", folder, source, "--json", "--min-accuracy", 0.79, "--report", tmp_path / "r.html").stdout
    )
    assert (figures["accuracy"], figures["left_out"]) == ((160 - (199 not in unsure)) / 200, 2)
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<svg"), "<img" in page, "&lt;img src=x&gt;" in page) == (2, False, True)
    all_wrong = [(text, min(each, key=each.get)) for text, each in zip(texts, scores, strict=True)]
    hopeless = save(tmp_path / "wrong.csv", [("text", "label"), *all_wrong])
    assert "No threshold" in run("calibrate", folder, hopeless, "--accuracy", "90%", code=1).stderr
    assert not (folder / "calibration.json").exists()
    run("calibrate", folder, source, "--accuracy", 0.85)
    done = run(
        "eval",
        folder,
        source,
        "--json",
        "--against",
        tiny,
        "--no-worse",
        "--min-macro-f1",
        0.99,
        "--report",
        tmp_path / "r.html",
        code=1,
    )
    after = json.loads(done.stdout)
    assert (after["answered"]["accuracy"] >= 0.95, after["against"]["changed"], len(after["failed"])) == (True, 0, 1)
    assert "--min-macro-f1" in done.stderr
    page = (tmp_path / "r.html").read_text()
    assert [each for each in (after["failed"][0], source.name, "Their rows count as wrong") if each not in page] == []
    models.save_classifier(folder, initializer_range=0.3)
    with pytest.raises(safeserve.FatalError, match=f"{folder}/calibration.json is stale"):
        safeserve.load(folder)


@pytest.mark.parametrize("name", ["in.parquet", "in.csv.gz"])
def test_a_row_for_each_piece_with_vectors_that_say_how_they_were_made(tmp_path, name):
    model = models.save_classifier(tmp_path / "m", head="")
    rows = pa.table({"id": ["007", "8", "9"], "text": ["my card\n\nlate fee", "", "why"], "seen": [True] * 3})
    if name == "in.parquet":
        pq.write_table(rows, tmp_path / name)
    else:
        rows.to_pandas().to_csv(tmp_path / name, index=False)
    flags = ("-p", "split=paragraph", "-p", "merge=none", "--prompt", "passage=passage: ", "-p", "input_type=document")
    assert "Wrote 4 rows" in run("predict", model, tmp_path / name, "-o", tmp_path / "out.parquet", *flags).stdout
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.select(["id", "text", "start", "end"]).to_pydict() == {
        "id": ["007", "007", "8", "9"],
        "text": ["my card", "late fee", "", "why"],
        "start": [0, 9, None, 0],
        "end": [7, 17, None, 3],
    }
    field = found.schema.field("embedding")
    assert (field.type.list_size, field.metadata[b"prompt"], field.metadata[b"model"]) == (32, b"passage: ", b"m")
    expected = Local(model)({"input": "passage: late fee", "normalize": False})["data"][0]["embedding"]
    np.testing.assert_allclose(found["embedding"][1].as_py(), expected, atol=0.01)


def test_only_the_pieces_of_a_long_document_have_to_fit_a_workbooks_cells(tiny, tmp_path):
    source = save(tmp_path / "in.csv", [("text",), (f"my card\n\n{' ' * 40_000}late fee",)])
    flags = ("-o", tmp_path / "out.xlsx", "-p", "split=paragraph", "-p", "merge=none")
    assert "Wrote 2 rows" in run("predict", tiny, source, *flags).stdout


def test_cut_rows_are_counted_and_a_calibration_serves_as_it_was_measured(tiny, tmp_path):
    model, texts = shutil.copytree(tiny, tmp_path / "m"), ["\n\n".join(models.texts(6, seed)) for seed in range(120)]
    answers = Local(tiny)({"inputs": texts})
    cut = f"cut to the model's limit: {sum('truncated' in each for each in answers)}. To read them whole, add -p split"
    labels = [each["label"] for each in Local(tiny)({"inputs": texts, "split": "paragraph"})]
    source = save(tmp_path / "in.csv", [("text", "label"), *zip(texts, labels, strict=True)])
    assert cut in run("predict", model, source, "-o", tmp_path / "out.xlsx").stderr
    assert cut in run("calibrate", model, source).stderr
    assert json.loads(run("eval", model, source, "--json").stdout)["truncated"] > 100
    split = ("-p", "split=paragraph", "--precision", "float32")
    assert (
        "fitted with no parameters" in run("predict", model, source, "-o", tmp_path / "out.csv", *split, code=1).stderr
    )
    said = run("calibrate", model, source, "--accuracy", 0.9, *split).stdout
    figures = json.loads(run("eval", model, source, "--json", *split).stdout)
    assert (figures["truncated"], figures["accuracy"]) == (0, 1)
    assert f"to {figures['calibration_error']:.4f}." in said
    assert f"answers {figures['answered']['coverage']:.1%}" in said


def test_eval_stops_where_the_file_counts_from_another_number(tiny, tmp_path):
    source = save(tmp_path / "in.csv", [("text", "label"), *zip(models.texts(30), [1, 2, 3] * 10, strict=True)])
    assert "from 1 to 3, and tiny from 0 to 2" in run("eval", tiny, source, "--compile=off", code=1).stderr


def test_eval_judges_no_two_models_by_two_truths(tiny, tmp_path):
    source = save(tmp_path / "in.csv", [("text", "label"), *zip(models.texts(30), [0, 1] * 15, strict=True)])
    old = models.save_classifier(tmp_path / "old", id2label={0: "card", 1: "refund"})
    assert "different truths" in run("eval", tiny, source, "--against", old, "--compile=off", code=1).stderr


def test_eval_reads_doccanos_cells(tmp_path):
    model, texts = (
        models.save_setfit(tmp_path / "m", OneVsRestClassifier(LogisticRegression()), "multi"),
        models.texts(60),
    )
    cells = ["#".join(np.array(models.LABELS)[row == 1]) for row in np.asarray(model.predict(texts))]
    source = save(tmp_path / "in.csv", [("text", "label"), *zip(texts, cells, strict=True)])
    assert any("#" in cell for cell in cells)
    assert json.loads(run("eval", tmp_path / "m", source, "--json", "--compile=off").stdout)["macro_f1"] == 1


def test_a_huge_cell_and_a_full_disk_are_named(tiny, tmp_path):
    source = save(tmp_path / "in.csv", [["text"], ["late " * 2_000_000], ["my card"]])
    run("predict", tiny, source, "-o", tmp_path / "out.jsonl", "--compile=off")
    errors = [json.loads(line)["error"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert errors == ["the text has 10,000,000 characters; the limit is 2,000,000 (max_text_chars).", None]
    (tmp_path / "full.csv.writing").symlink_to("/dev/full")
    said = run("predict", tiny, source, "-o", tmp_path / "full.csv", "--compile=off", code=1).stderr
    assert ("full.csv cannot be written: No space left" in said, "TMPDIR" in said) == (True, False)
    assert chunks_in(tmp_path / "full.csv") == 2


@pytest.fixture(scope="module")
def ray_address(tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("r")
    arguments = ["start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=3"]
    arguments += ["--disable-usage-stats", "--include-dashboard=false", "--object-store-memory=200000000"]
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # It keeps Ray on loopback, on Linux too.
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        # Even with its statistics off, Ray asks the clouds' metadata addresses, and reports that they are off.
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name, value in {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1,localhost"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        with harness.Server([harness.BIN / "ray", *arguments], port, home, {"PYTHONUNBUFFERED": "1"}) as cluster:
            harness.wait_for(lambda: "runtime started" in cluster.log or cluster.process.poll() is not None, 180, "Ray")
            assert cluster.process.poll() is None, cluster.log
            listening = [each for member in cluster.family() for each in member.net_connections() if not each.raddr]
            assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} <= {"127.0.0.1", "::1"}
            yield f"127.0.0.1:{port}", cluster


def owners_of_engines(cluster):
    """The Ray workers that have loaded a model."""
    found = []
    for member in cluster.family():
        with contextlib.suppress(psutil.Error):
            if member.name() == "safeserve-fork":
                found.append(member.parent())
    return found


def test_on_ray_a_killed_worker_changes_no_row(tiny, labelled, ray_address, tmp_path):
    (source, expected), (address, cluster), output = labelled, ray_address, tmp_path / "out.csv"
    with subprocess.Popen(command("predict", tiny, source, "-o", output, "--ray", address)) as process:
        harness.wait_for(lambda: chunks_in(output) >= 2 or process.poll() is not None, 400, "some chunks")
        owners_of_engines(cluster)[0].kill()
        assert process.wait(400) == 0
    assert output.read_bytes() == expected


def test_on_ray_serve_a_killed_replica_is_replaced(tiny, labelled, ray_address, tmp_path):
    (address, cluster), port = ray_address, free_port()
    application = {"name": "tickets", "import_path": "safeserve.ray:app"}
    application["args"] = {"model": str(tiny), "max_replicas": 2, "threshold": 1, "max_body_bytes": 1000}
    without_key = application | {"name": "open", "route_prefix": "/open"}
    application["runtime_env"] = {"env_vars": {"SAFESERVE_API_KEY": builtin.KEY}}
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application, without_key]}
    (tmp_path / "serve.yaml").write_text(json.dumps(config))
    serving = [harness.BIN / "serve", "run", "--address", address, "serve.yaml"]
    with harness.Server(serving, port, tmp_path) as server:
        harness.wait_for(lambda: server.post({"inputs": "a"}).status == 401, 400, "a replica")
        harness.wait_for(lambda: server.post({"inputs": "a"}, "/open/predict").status == 200, 400, "the other")
        assert server.post({"inputs": "a"}, "/open/predict", {"Host": "rebound.example.org"}).status == 403
        server.post = functools.partial(server.post, headers=builtin.AUTHORIZED)
        before = server.wait(400)["engine_pid"]
        assert_right(tiny, "fee", server.post({"inputs": "fee"}, "/predict").json()[0])
        assert_right(tiny, "fee", server.post({"inputs": "fee"}, "/any/path").json()[0])
        assert builtin.metric(server, "safeserve_requests_total", outcome="ok") >= 2
        assert server.get("/ping").json() == {"status": "Healthy"}
        [answer] = server.post({"inputs": "my card", "id": 1}, "/explanations/tickets").json()
        assert_right(tiny, "my card", answer)
        assert (answer["id"], answer["unsure"], len(answer["attributions"])) == (1, True, 2)
        assert [server.post(body).status for body in ({"inputs": None}, {"inputs": "a" * 1000})] == [400, 413]
        [replica] = [each for each in owners_of_engines(cluster) if before in [p.pid for p in each.children(True)]]
        replica.kill()
        harness.wait_for(lambda: server.status().get("engine_pid", before) != before, 300, "another replica")
        assert_right(tiny, "late", server.post({"inputs": "late"}).json()[0])


def test_on_ray_a_worker_that_always_dies_ends_the_run(tiny, labelled, ray_address, tmp_path):
    (source, _), (address, cluster) = labelled, ray_address
    arguments = command("predict", tiny, source, "-o", tmp_path / "out.csv", "--ray", address)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:

        def has_ended():
            for owner in owners_of_engines(cluster):
                with contextlib.suppress(psutil.Error, AttributeError):
                    owner.kill()
            return process.poll() is not None

        try:
            harness.wait_for(has_ended, 300, "the run to give up")
        finally:
            process.kill()
        assert (process.returncode, "workers keep dying" in process.stderr.read()) == (1, True)


def test_on_ray_idle_workers_that_are_lost_together_do_not_end_the_run(ray_address):
    script = """
import ray, sys
from safeserve.tools.predict import on_ray

class Worker(on_ray._Worker):  # without a model, so that many fit
    def start(self, work): pass
    def label(self, chunk): return [chunk]

ray.init(sys.argv[1])
pool = on_ray._Pool(on_ray.Assignment("", {"device": "cpu"}, "", 1, 1))
pool._actor = ray.remote(num_cpus=0)(Worker)
pool._idle = [pool._actor.remote() for _ in range(6)]
for worker in pool._idle:
    ray.kill(worker)
pool.waiting.append(on_ray._Task(0, "text"))
while not pool.done:
    pool.step()
"""
    subprocess.run([harness.BIN / "python", "-c", script, ray_address[0]], check=True, timeout=120)
