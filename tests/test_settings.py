import json

import pytest

from conftest import ROOT
from safeserve.core import machine
from safeserve.core.errors import StartError
from safeserve.core.settings import FIELDS, gather, to_environ, to_file


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (tmp_path / "safeserve.json").write_text(json.dumps({"threads": 1, "workers": 1, "max_texts": 1}))
    variables = {"SAFESERVE_THREADS": "2", "SAFESERVE_WORKERS": "2", "SAFESERVE_SERVICE_HOST": "from kubernetes"}
    assert gather(tmp_path, variables, {"threads": "3"}) == {"threads": 3, "workers": 2, "max_texts": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_write_them_survive_the_file_and_the_environment(tmp_path, encoding):
    written = {"compile": ["Max-Autotune", "my.Backend", "off"], "truncate": "No", "precision": " BF16 "}
    (tmp_path / "safeserve.json").write_text(json.dumps(written), encoding)
    values = gather(tmp_path, {})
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
    with pytest.raises(StartError, match=cause):
        gather(tmp_path, variables)


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in FIELDS if f"| `{name}` |" not in page] == []


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    assert (machine.cpu_limit(tmp_path), machine.free_memory(tmp_path)) == (1, 700)
