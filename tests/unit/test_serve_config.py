"""`serve --config`, up to the point where the server would start."""

import re

import pytest

from paths import ROOT
from safeserve.cli.main import main
from safeserve.hosts.builtin import server

CONFIG = """\
version: 1
port: 9000
memory-limit: 1GiB
access_log: yes
cors_origin: [https://App.example.com/, "http://localhost:3000"]
allowed_host: models.example.com:443
compile: off
threshold: 0.1
models:
  007: owner/name
  intents:
    model: runs/café
    threshold: 0.5
    compile: [aot, eager]
"""


@pytest.fixture
def start(tmp_path, monkeypatch, capfd):
    """Gives the server's options and its port, or else the error."""
    (tmp_path / "runs/café").mkdir(parents=True)
    started = []
    monkeypatch.setattr(server, "run", lambda options, port, *_: started.append((options, port)))

    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
        code = main(["serve", "--config", str(tmp_path / "serve.yaml"), *flags])
        return capfd.readouterr().err if code else started.pop()

    return run


def test_the_file_gives_flags_and_each_models_settings_and_the_command_line_outranks_it(start, tmp_path):
    options, port = start(CONFIG)
    assert (port.address.port, options.memory_limit, options.access_log) == (9000, 2**30, True)
    assert options.cors_origins == ("https://app.example.com", "http://localhost:3000")
    assert options.allowed_hosts == ("models.example.com",)
    assert options.models == {"007": "owner/name", "intents": f"{tmp_path}/runs/café"}
    assert options.flags == {"compile": "off", "threshold": "0.1"}
    assert options.own_flags["intents"] == {"threshold": "0.5", "compile": "aot,eager"}
    options, port = start(CONFIG, "--port=9001", "--threshold=0.9", "--no-access-log", "other/model")
    assert (port.address.port, options.access_log, options.own_flags["intents"]["threshold"]) == (9001, False, "0.9")
    assert list(options.models) == ["model", "007", "intents"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(start, encoding):
    assert start(CONFIG.replace("\n", " \r\n"), encoding=encoding) == start(CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1", "", "has no version"),
        ("version: 1", "version: 2", "has version 2"),
        ("port: 9000", "port: high", "port: must be from 1 to 65535"),
        ("port: 9000", "port: [1, 2]", "port must have a value, and only one"),
        ("port: 9000", "prot: 9000", "Did you mean port?"),
        ("port: 9000", "api_key:", "api_key must have a value"),
        ("port: 9000", "api_key: 's3cret", "not valid YAML at line"),
        ("port: 9000", "api_key: *s3cret", "needs quotes"),
        ("port: 9000", "compile: auto", "line 7: compile is given twice"),
        ("port: 9000", "memory_limit: 2GB", "gives memory_limit twice"),
        ("access_log: yes", "access_log: maybe", "must be true or false"),
        ("threshold: 0.5", "threshold: 5", "threshold of intents must be a number from 0 to 1"),
        ("threshold: 0.5", "port: 5", "port of intents is no flag or setting"),
        ("    model: runs/café\n", "", "intents has no `model`"),
        ("007:", "my model:", "cannot be a model's name"),
        ("App.example.com/", "a.com/page", "with no path"),
        (CONFIG, "- a\n- b", "must hold lines like"),
    ],
)
def test_a_fault_is_named(start, old, new, cause):
    error = start(CONFIG.replace(old, new))
    assert (cause in error, "s3cret" in error) == (True, False), error


def test_parameters_are_typed_and_overridden_one_by_one(start):
    text = CONFIG + "    parameters: {top_k: 2, candidate_labels: [1, no]}\n    prompts: {query: 'q: '}\n"
    options, _ = start(text + "parameters:\n  split: window\n", "-p", "truncate=false", "--prompt", "passage=p: ")
    assert options.flags["parameters"] == {"split": "window", "truncate": False}
    assert options.own_flags["intents"]["parameters"] == {
        "top_k": 2,
        "candidate_labels": ["1", "no"],
        "truncate": False,
    }
    assert options.own_flags["intents"]["prompts"] == {"query": "q: ", "passage": "p: "}


def test_the_manuals_example(start, tmp_path):
    (tmp_path / "store").mkdir()
    [example] = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/server.md").read_text())
    options, _ = start(example.replace("log_format: json", ""))
    assert (options.store, options.own_flags.keys() > options.models.keys()) == (tmp_path / "store", True)
