import json

import pytest

from paths import ROOT
from safeserve.core import machine
from safeserve.core.errors import FatalError
from safeserve.core.settings import FIELDS, gather, to_environ, to_file


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (tmp_path / "safeserve.json").write_text(json.dumps({"threads": 1, "workers": 1, "max_texts": 1}))
    variables = {"SAFESERVE_THREADS": "2", "SAFESERVE_WORKERS": "2", "SAFESERVE_SERVICE_HOST": "from kubernetes"}
    assert gather(tmp_path, variables, {"threads": "3"}) == {"threads": 3, "workers": 2, "max_texts": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_write_them_survive_the_file_and_the_environment(tmp_path, encoding):
    written = {"compile": ["Max-Autotune", "my.Backend", "off"], "truncate": "No", "precision": " BF16 "}
    (tmp_path / "safeserve.json").write_text(json.dumps(written), encoding)
    trusted = {"SAFESERVE_TRUST_REMOTE_CODE": "1"}
    values = gather(tmp_path, trusted)
    del values["trust_remote_code"]
    assert values == {"compile": ("max-autotune", "my.Backend", "eager"), "truncate": False, "precision": "bfloat16"}
    assert gather(tmp_path / "elsewhere", to_environ(values)) == values
    (tmp_path / "safeserve.json").write_text(to_file(values))
    assert gather(tmp_path, {}) == values


@pytest.mark.parametrize(
    ("file", "variables", "cause"),
    [
        ("{}", {"SAFESERVE_PRECISON": "auto"}, "SAFESERVE_PRECISON is not a setting. Did you mean precision?"),
        ("{}", {"SAFESERVE_THREADS": "-1"}, "SAFESERVE_THREADS must be a whole number"),
        ('{"hang_timeout": "nan"}', {}, '"hang_timeout" in .* must be a number of seconds'),
        ('{"version": 2}', {}, "Upgrade safeserve"),
        ('{"compile": ', {}, "cannot be read as JSON"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, file, variables, cause):
    (tmp_path / "safeserve.json").write_text(file)
    with pytest.raises(FatalError, match=cause):
        gather(tmp_path, variables)


def test_whole_numbers_may_be_written_with_a_point(tmp_path):
    (tmp_path / "safeserve.json").write_text('{"version": 1.0, "max_texts": 5.0}')
    assert gather(tmp_path, {}) == {"max_texts": 5}


def test_a_model_from_the_hub_sets_no_path(tmp_path):
    (snapshot := tmp_path / "models--someone--model/snapshots/abc").mkdir(parents=True)
    for folder in (tmp_path, snapshot):
        (folder / "safeserve.json").write_text('{"status_dir": "/a", "cache_dir": "/b", "max_texts": 5}')
    assert gather(snapshot, {"SAFESERVE_CACHE_DIR": "/mine"}) == {"max_texts": 5, "cache_dir": "/mine"}
    assert gather(tmp_path, {})["status_dir"] == "/a"


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in FIELDS if f"| `{name}` |" not in page] == []


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    assert (machine.cpu_limit(tmp_path), machine.free_memory(tmp_path)) == (1, 700)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/container", {"pod/cpu.max": "100000 100000", "pod/container/cpu.max": "max 100000"}),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"}),
    ],
)
def test_the_quota_of_a_group_above_or_below_the_mount_counts(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cpu_limit(tmp_path, tmp_path / "membership") == 1
    assert machine.cpu_limit(tmp_path, tmp_path / "none") == 64


def test_parameters_and_prompts_are_overridden_one_by_one(tmp_path):
    own = {"parameters": {"split": "window", "merge": "mean", "prompt": "a", "top_k": 2}, "prompts": {"query": "q: "}}
    (tmp_path / "safeserve.json").write_text(json.dumps(own))
    variables = {"SAFESERVE_PARAMETERS": '{"split": "none"}', "SAFESERVE_PROMPTS": '{"passage": "p: "}'}
    values = gather(tmp_path, variables, {"parameters": {"prompt_name": "query"}})
    assert values == {
        "parameters": {"top_k": 2, "split": "none", "prompt_name": "query"},
        "prompts": {"query": "q: ", "passage": "p: "},
    }
    assert gather(tmp_path, to_environ(values)) == values
