"""Which hooks are refused, and which have to take one request at a time."""

import json
import shutil

import pytest

from safeserve.core.errors import FatalError
from safeserve.service.hooks import Hooks, find_hooks


def hooks_with(tmp_path, top="", before="pass", after="pass"):
    (tmp_path / "helper.py").write_text("box = {}\ndef keep(value): box['last'] = value")
    (tmp_path / "bare_folder").mkdir()
    shutil.copy(tmp_path / "helper.py", tmp_path / "bare_folder")
    (tmp_path / "hooks.py").write_text(
        f"import json, logging, os, re\n{top}\n"
        f"def input_fn(body, kind, context=None):\n    {before}\n    return json.loads(body)\n"
        f"def output_fn(prediction, accept, context=None):\n    {after}\n    return prediction\n"
    )
    return Hooks(tmp_path / "hooks.py", private=True)


@pytest.mark.parametrize(
    "parts",
    [
        {"top": "last = None", "before": "global last; last = body"},
        {"top": "state = {}", "before": "state['id'] = body"},
        {"top": "state = {}", "before": "alias = state; alias['id'] = body"},
        {"top": "state = {'ids': []}", "before": "state['ids'].append(body)"},
        {"top": "pending = []", "before": "pending.append(body)", "after": "pending.pop()"},
        {"top": "import threading; local = threading.local()", "before": "local.id = body"},
        {"top": "class State: pass", "before": "setattr(State, 'id', body)"},
        {"top": "import contextvars; var = contextvars.ContextVar('v')", "before": "var.set(body)"},
        {"top": "def keep(value, box=[]): box.append(value)", "before": "keep(body)"},
        {"top": "import helper", "before": "helper.keep(body)"},
        {"top": "from helper import keep", "before": "keep(body)"},
        {"before": "from helper import keep; keep(body)"},
        {"top": "import bare_folder.helper", "before": "bare_folder.helper.keep(body)"},
        {"before": "import math; math.last = body"},
        {"top": "import numpy", "before": "numpy.savetxt('last', [1])"},
        {"before": "input_fn.last = body"},
        {"before": "os.environ.update(LAST=body)"},
        {"before": "open('last', 'w').write(body)"},
    ],
    ids=lambda parts: parts["before"],
)
def test_hooks_that_may_share_a_value_take_one_request_at_a_time(tmp_path, parts):
    assert hooks_with(tmp_path, **parts).one_at_a_time


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "context.id = body", "after": "prediction[0]['id'] = context.id"},
        {"top": "NAMES = {'a': 'b'}; LIMIT = 3", "after": "NAMES.get('a'), NAMES['a'], 'a' in NAMES, LIMIT"},
        {"top": "log = logging.getLogger(); WORD = re.compile('a')", "before": "log.info(WORD.sub('', body))"},
        {"top": "def clean(text, end='.'): return text + end", "before": "clean(body)"},
    ],
    ids=str,
)
def test_hooks_that_plainly_share_nothing_run_side_by_side(tmp_path, parts):
    assert not hooks_with(tmp_path, **parts).one_at_a_time


@pytest.mark.parametrize(
    ("source", "step"),
    [
        ("def predict_fn(data, model): ...", "Move its rules .* delete predict_fn"),
        ("from rules import *", "delete predict_fn"),
        ("def model_fn(folder):\n    global limit\n    limit = 1", "delete model_fn"),
        ("limits = {}\ndef model_fn(folder):\n    limits['a'] = 1", "delete model_fn"),
        ("limits = {}\ndef model_fn(folder):\n    limits.update(a=1)", "delete model_fn"),
        ("class Limits: ...\ndef model_fn(folder):\n    Limits.a = 1", "delete model_fn"),
    ],
)
def test_a_part_that_would_be_dropped_is_refused_except_in_an_archive_that_exists(tmp_path, source, step):
    (code := tmp_path / "code").mkdir()
    (code / "rules.py").write_text("def predict_fn(data, model): ...")
    (code / "inference.py").write_text(f"{source}\ndef input_fn(body, kind): ...")
    with pytest.raises(FatalError, match=step):
        find_hooks(code)
    (tmp_path / "safeserve-archive.json").write_text(json.dumps({"safeserve": {"format": 1, "version": "0.1.0"}}))
    assert find_hooks(code) == code / "inference.py"


def test_a_model_fn_that_only_loads_is_passed_over(tmp_path):
    source = "import os\nmodel = None\ndef model_fn(folder):\n    model = {}\n    model['a'] = os.environ['A'] = '1'"
    (tmp_path / "inference.py").write_text(f"{source}\ndef input_fn(body, kind): ...")
    assert find_hooks(tmp_path) == tmp_path / "inference.py"
