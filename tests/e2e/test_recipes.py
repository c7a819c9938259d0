"""Runs every block of the recipes page, in order."""

import contextlib
import csv
import json
import os
import re
import subprocess
import sys

import pytest

import builtin
import harness
import models
import natives
from harness import free_port
from paths import ROOT


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "text", "label")[: len(rows[0]) + 1], *((f"00{at}", *row) for at, row in enumerate(rows))]
        )


def prepare(home):
    sys.path.append(str(ROOT / "scripts"))
    from train_demo import EXAMPLES

    def worded(*forms):
        return [(form.format(text), label) for form in forms for label, texts in EXAMPLES.items() for text in texts]

    write(home / "train.csv", worded("{}"))
    write(home / "held-out.csv", worded("Hi. {}", "{} Thanks.", "Sorry, {}", "{} Urgent!", "Hello: {}"))
    write(home / "test.csv", worded("Question: {}"))
    write(home / "tickets.csv", [(text,) for text, _ in worded("{} Bye.")] + [(text,) for text in models.texts(6)])
    write(
        home / "threads.csv",
        worded(*(f"{start},\n\n{{}}\n\nRegards" for start in ("Hi", "Hello", "Sir", "All", "Team"))),
    )
    document = {"id": "hours.txt", "text": "Cats sleep a lot.\n\nThe shop opens at nine."}
    (home / "documents.jsonl").write_text(json.dumps(document))
    natives.with_pooling(models.save_classifier(home / "search", head=""))
    models.save_classifier(home / "ranker", id2label={0: "LABEL_0"})
    models.save_classifier(
        home / "guard", id2label={0: "entailment", 1: "other"}, label2id={"entailment": 0, "other": 1}
    )
    models.save_classifier(home / "names", head="TokenClassification")


@pytest.mark.slow
def test_every_recipe_works(tmp_path):
    prepare(tmp_path)
    port, printed = free_port(), ""
    env = os.environ | {
        "PATH": f"{harness.BIN}:{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "SAFESERVE_COMPILE": "native,eager",
    }
    page = (ROOT / "docs/recipes.md").read_text().replace("8080", str(port)).replace("max_steps=150", "max_steps=4")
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
    for expected in ("mostly for the word", "Wrote 30 rows", '"T-17"', '"unsure"', "(in hours.txt, from", '"intent"'):
        assert expected in printed
    assert "DOCUMENT because of: Please send me a copy of the signed contract.\n" in printed
    assert re.search(
        r"a threat at [\d.]+: (The report is attached|Alex wrote it in Lisbon|Pay by .* down)\.\n", printed
    )
    assert "Without names: [" in printed
    assert 1 < len((tmp_path / "corrected.csv").read_text().splitlines()) < 30
    assert "<svg" in (tmp_path / "report.html").read_text()
