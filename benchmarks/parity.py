"""Served answers against setfit's own, on labelled texts, once the ladder has been climbed."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from setfit import SetFitModel

import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `safeserve serve`.")
    parser.add_argument("model", type=Path, help="a SetFit folder")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column and a label column")
    parser.add_argument("--label-column", default="category")
    options, flags = parser.parse_known_args()
    rows = harness.read_rows(options.texts)
    texts = [row["text"] for row in rows]
    reference = SetFitModel.from_pretrained(str(options.model))
    truth = [reference.labels.index(row[options.label_column]) for row in rows]
    expected = reference.predict_proba(texts, as_numpy=True)

    with (
        tempfile.TemporaryDirectory() as home,
        harness.safeserve(options.model.resolve(), Path(home), *flags) as server,
    ):

        def scores(text: str) -> list[float]:
            reply = server.post({"inputs": text, "parameters": {"top_k": None}}).json()
            by_label = {each["label"]: each["score"] for each in reply}
            return [by_label[label] for label in reference.labels]

        before = server.wait(settled=True)
        with ThreadPoolExecutor(16) as clients:
            served = np.array(list(clients.map(scores, texts)))
        after = server.status()

    gap = np.abs(served - expected).max()
    ours, theirs = (100 * np.mean(each.argmax(axis=1) == truth) for each in (served, expected))
    print(f"{len(texts):,} texts in {before['mode']}, {before['precision']}, with {after['restarts']} restarts")
    print(f"largest difference in a probability: {gap:.2g}")
    print(f"labels that differ: {np.sum(served.argmax(axis=1) != expected.argmax(axis=1))}")
    print(f"accuracy: {ours:.2f}% served, {theirs:.2f}% from setfit")
    if gap > 0.02 or abs(ours - theirs) > 0.3:
        raise SystemExit("The answers are further from setfit's than safeserve promises.")


if __name__ == "__main__":
    main()
