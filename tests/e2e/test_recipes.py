"""Runs every block of the recipes page, in order."""

import contextlib
import csv
import os
import re
import shutil
import subprocess
import sys

import joblib
import pytest
from sklearn.linear_model import LogisticRegression

import builtin
import harness
import models
from harness import free_port
from paths import ROOT


def prepare(home):
    texts = list(dict.fromkeys(models.texts(400)))[:300]
    model = models.save_setfit(home / "router", LogisticRegression())
    rows = list(zip(range(300), texts, model.predict(texts), strict=True))
    for name, part in {"held-out": rows[:200], "test": rows[200:], "tickets": rows}.items():
        with (home / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text", "label"), *part])
    shutil.copytree(home / "router", home / "router-new")
    model.model_head.coef_ *= 1.001
    joblib.dump(model.model_head, home / "router-new/model_head.pkl")
    models.save_classifier(home / "search", head="")
    models.save_classifier(home / "ranker", id2label={0: "LABEL_0"})


@pytest.mark.slow
def test_every_recipe_works(tmp_path):
    prepare(tmp_path)
    port, printed = free_port(), ""
    env = os.environ | {
        "PATH": f"{harness.BIN}:{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "SAFESERVE_COMPILE": "native,eager",
    }
    page = (ROOT / "docs/recipes.md").read_text().replace("8080", str(port))
    with contextlib.ExitStack() as stack:
        for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
            if code.startswith("safeserve serve"):
                server = stack.enter_context(harness.Server(code.split(), port, tmp_path, env))
                harness.wait_for(lambda started=server: started.get("/ping").status == 200, 300, "the server")
                continue
            command = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language]
            done = subprocess.run([*command, code], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, code + done.stderr
            printed += done.stdout
        builtin.wait(server, "router", model_version="2")
    for expected in ("mostly for the word", "Wrote 300 rows", '"T-17"', '"unsure"', "Best passage:", '"intent"'):
        assert expected in printed
    assert "<svg" in (tmp_path / "report.html").read_text()
