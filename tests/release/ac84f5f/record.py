"""Writes stored/ and recorded.json. With ac84f5f installed, in tests/: python -m release.ac84f5f.record"""

import json
import random
import shutil
import tempfile
from pathlib import Path

from sentence_transformers import SentenceTransformer
from setfit import SetFitModel
from sklearn.linear_model import LogisticRegression

from release import user as first
from release.ac84f5f import calls, user

TOPICS = {"card": "where is my card", "fee": "the fee late", "other": "help cafe model ready"}


def tickets(count, seed):
    rng = random.Random(seed)
    labels = rng.choices(list(TOPICS), k=count)
    return [(" ".join(rng.choices(TOPICS[label].split() * 3 + ["?", "user"], k=4)), label) for label in labels]


def run(home, *arguments):
    done = first.run(home, *arguments)
    assert done.returncode == 0, done.stderr


def save_router(home):
    body = SentenceTransformer(str(first.STORED / "models/embedder"), device="cpu")
    texts, labels = zip(*tickets(300, seed=1), strict=True)
    head = LogisticRegression(max_iter=1000).fit(body.encode(list(texts)), labels)
    setfit = SetFitModel(model_body=body, model_head=head)
    setfit.generate_model_card = lambda: ""
    setfit.save_pretrained(user.STORED / "router")
    (user.STORED / "router/README.md").unlink(missing_ok=True)
    lines = (f"{number:04},{text},{label}\n" for number, (text, label) in enumerate(tickets(600, seed=2)))
    (user.STORED / "tickets.csv").write_text("id,text,label\n" + "".join(lines))
    run(home, "calibrate", user.STORED / "router", user.STORED / "tickets.csv", "--accuracy=0.95")


def package(home):
    run(home, "package", user.STORED / "router", "-o", user.STORED / "native.tar.gz", "--model-version=3")
    run(home, "package", first.STORED / "models/generator", "-o", "settings.mar", *calls.SETTING_FLAGS)
    shutil.unpack_archive(home / "settings.mar", home / "settings", "zip")
    shutil.copy(home / "settings/model/safeserve.json", user.STORED)


def half_finish_a_run(home):
    """The journal of a whole run, cut where a kill in its second chunk would leave it."""
    journal = home / "labelled.csv.partial"
    journal.touch()
    with journal.open("rb") as kept:  # The command removes it when it is done.
        run(home, "predict", user.STORED / "router", user.STORED / "tickets.csv", "-o", "labelled.csv")
        header, chunk, last = kept.readlines()
    (user.STORED / journal.name).write_bytes(header + chunk + last[:100])
    shutil.copy(home / "labelled.csv", user.STORED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        user.STORED.mkdir(exist_ok=True)
        save_router(home)
        package(home)
        half_finish_a_run(home)
        answers, _ = user.loaded(user.STORED / "router", compile="off")
        recorded = user.routes(home) | {"loaded": answers, "evaluated": user.evaluated(home)}
    Path(__file__).with_name("recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
