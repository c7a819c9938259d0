"""Whatever was written against version 0.1.0, or stored with it, still works."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from release import calls, user

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
FREE_TO_DIFFER = ("id", "created", "message", "error")  # in their values, but not in their types
BUDGETS = {
    "max_input_tokens": 20,
    "max_total_tokens": 30,
    "max_batch_prefill_tokens": 16,
    "max_batch_total_tokens": 200,
}


def assert_holds(old, new, where):
    """Replies only gain keys."""
    if isinstance(old, float):
        assert new == pytest.approx(old, abs=1e-3), where
        return
    assert type(new) is type(old), where
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for name, value in old.items():
            if name in FREE_TO_DIFFER and "special" not in old:  # A token's id is part of the answer.
                assert type(new[name]) is type(value), f"{where}.{name}"
            elif name == "warnings":
                assert new[name], f"{where}.{name}"
            else:
                assert_holds(value, new[name], f"{where}.{name}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for place, pair in enumerate(zip(old, new, strict=True)):
            assert_holds(*pair, f"{where}[{place}]")
    else:
        assert new == old, where


def assert_replies(port, model):
    for call, old in zip(calls.REQUESTS[model], RECORDED["replies"][model], strict=True):
        assert_holds(old, user.send(port, call), str(call)[:200])


@pytest.mark.parametrize("model", [each for each in calls.REQUESTS if each != "intents.mar"])
def test_replies(model, tmp_path):
    with user.served(tmp_path, model) as port:
        assert_replies(port, model)


def test_the_archives_replies_routes_reports_and_metrics(tmp_path):
    metrics = user.free_port()
    with user.served(tmp_path, "intents.mar", f"--metrics-port={metrics}") as port:
        assert_replies(port, "intents.mar")
        for path in ("/predictions/m", "/predictions/m/v1", "/predictions/m/v1/embeddings", "/models/m/invoke"):
            assert_holds(RECORDED["replies"]["intents.mar"][0], user.send(port, calls.ask(calls.A), path), path)
        reports = user.reports(tmp_path, port)
        for name, old in RECORDED["keys"].items():
            assert set(old) <= user.keys(reports[name]), name
        assert reports["check"]["budgets"].items() >= BUDGETS.items()
        # The compiled model is read. It then suits this machine, or the warning says what it was built for.
        assert all("it was built" in each for each in reports["status"]["warnings"] if "compiled model" in each)
        user.wait_for(lambda: set(RECORDED["metrics"]) <= set(user.metric_names(metrics)), 30)


def test_the_stored_compiled_model_serves_or_is_built_again(tmp_path):
    status = user.report(tmp_path, "check", user.STORED / "intents.mar", "--json", "--compile=aot,eager")
    assert (status["mode"], status["labels"]) == ("aot", ["card", "fee", "other"])


@pytest.mark.parametrize("arguments", calls.COMMAND_LINES, ids=lambda each: " ".join(each[:3]))
def test_flags(arguments, tmp_path):
    """The one flag that is added must be the only one that is refused. That way no command runs."""
    done = user.run(tmp_path, *arguments, "--no-such-flag")
    assert (done.returncode, done.stderr.rpartition("unrecognized arguments: ")[2]) == (2, "--no-such-flag\n")


def test_version_and_exit_codes(tmp_path):
    assert user.run(tmp_path, "--version").stdout.startswith("safeserve ")
    assert user.run(tmp_path).returncode == 2
    done = user.run(tmp_path, "check", "./missing", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout).keys() >= {"ready", "settled", "mode", "attempts", "error"}


@pytest.mark.parametrize("source", ["file", "our variables", "other servers' variables"])
def test_settings(source, tmp_path):
    model = shutil.copytree(user.STORED / "models/generator", tmp_path / "model")
    variables = {}
    if source == "file":
        shutil.copy(user.STORED / "safeserve.json", model)
    elif source == "our variables":
        variables = {f"SAFESERVE_{name.upper()}": value for name, value in calls.SETTINGS.items()}
    else:
        variables = calls.OTHER_SERVERS_VARIABLES | {"SAFESERVE_COMPILE": "off"}
    status = user.report(tmp_path, "check", model, "--json", **variables)
    assert (status["ready"], status["ladder"]) == (True, ["eager"])
    assert status["budgets"].items() >= BUDGETS.items()


@pytest.mark.parametrize("name", calls.CHOICES)
def test_the_values_of_settings(name, tmp_path):
    """Settings are checked in the order of the file, so the error is about the bad one only if the first is sound."""
    model = shutil.copytree(user.STORED / "models/classifier", tmp_path / "model")
    for value in calls.CHOICES[name].split():
        (model / "safeserve.json").write_text(json.dumps({"version": 1, name: value, "threads": "many"}))
        error = user.report(tmp_path, "check", model, "--json")["error"]
        assert '"threads"' in error
        assert f'"{name}"' not in error


HOST = """
import json, sys
from ts.context import Context, RequestProcessor
from ts.metrics.metrics_store import MetricsStore
from safeserve.handler import handle
from safeserve.hosts.toolkit import model_fn, transform_fn

context = Context("m", sys.argv[1], {}, 1, None, "0.12.0", model_yaml_config={"minWorkers": 1})
context.metrics = type("Metrics", (MetricsStore,), {"add_metric": lambda *_, **__: None})({}, "m")
context.request_ids, context.request_processor = {0: "a"}, [RequestProcessor({"Content-Type": "application/json"})]
body = sys.argv[2].encode()
handle(None, context)
print(handle([{"body": bytearray(body)}], context)[0].decode())
print(transform_fn(model_fn(sys.argv[1], context), body, "application/json", "application/json", context).decode())
"""


def test_the_handler_and_the_toolkits_hooks_serve_an_unpacked_archive(tmp_path):
    with tarfile.open(user.STORED / "model.tar.gz") as archive:
        archive.extractall(tmp_path / "model", filter="data")
    command = [sys.executable, "-c", HOST, tmp_path / "model", json.dumps({"question": calls.A})]
    output = subprocess.check_output(command, env=user.environment(tmp_path, SAFESERVE_COMPILE="off"), timeout=300)
    assert list(map(json.loads, output.splitlines())) == [RECORDED["replies"]["model.tar.gz"][0]["body"]] * 2


def test_compile_and_its_report():
    import torch

    import safeserve

    model, example = torch.nn.Linear(4, 2).eval(), torch.ones(3, 4)
    expected = model(example)
    report = safeserve.compile(model=model, example_inputs=[example], modes=["no_such_module:backend", "eager"])
    assert isinstance(report, safeserve.Report)
    assert torch.equal(model(example), expected)
    assert (report.mode, report.compiled_calls, type(report.eager_calls)) == ("eager", 0, int)
    attempt = report.attempts[0]
    assert (attempt.mode, attempt.outcome) == ("no_such_module:backend", "failed")
    assert all(hasattr(attempt, name) for name in ("speedup", "cause", "remedy", "cached", "repair"))
