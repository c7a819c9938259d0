"""Other libraries' answers, and the manual's, to compare ours with."""

import json
import os
import re
import subprocess
import sys

import pytest

from paths import ROOT

SHORT = "My name is Alex and I live in Lisbon"
FOREIGN = "Меня зовут Алексей, 我住在东京 😀 وأعمل في Siemens"
_PLACES = ("Oslo", "Kyoto", "Lima", "Accra", "Quebec", "Perth", "Tunis")
LONG = " ".join(
    f"On day {day}, Maria Okonkwo-Hale of Vandersloot Ltd flew to {_PLACES[day % 7]} and sold {day * 37} umbrellas."
    for day in range(36)
)
TEXTS = [SHORT, LONG, "", FOREIGN]


def assert_close(got, expected, tolerance=1e-4, path="reply"):
    """The same shape, the same words, and numbers this near."""
    expected = expected.tolist() if hasattr(expected, "tolist") else expected
    if isinstance(expected, dict):
        assert isinstance(got, dict), (path, got)
        assert got.keys() - {"truncated"} == expected.keys() - {"truncated"}, path
        for key in expected:
            assert_close(got[key], expected[key], tolerance, f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert isinstance(got, list), (path, got)
        assert len(got) == len(expected), (path, got, expected)
        for place, pair in enumerate(zip(got, expected, strict=True)):
            assert_close(*pair, tolerance, f"{path}[{place}]")
    elif isinstance(expected, float):
        assert isinstance(got, float), (path, got)
        assert got == pytest.approx(expected, abs=tolerance, rel=tolerance), path
    else:
        assert got == expected, path


def manual(model):
    """The requests and replies that the manual shows for this model."""
    pages = [(ROOT / "docs" / name).read_text() for name in ("tasks.md", "long-texts.md")]
    sections = [each for page in pages for each in page.split("\n## ") if f"serve {model}`" in each]
    blocks = [json.loads(block) for block in re.findall(r"```json\n(.*?)```", "".join(sections), re.DOTALL)]
    assert blocks
    return list(zip(blocks[::2], blocks[1::2], strict=True))


def assert_manual_holds(post, model):
    for request, reply in manual(model):
        assert_close(post(request), reply, 0.01)


def install_version_4(folder):
    """transformers 5 has no question-answering pipeline. This brings an old client of the Hub's, too."""
    packages = ["transformers==4.57.1", "huggingface_hub==0.36.0", "tokenizers==0.22.1"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *packages], check=True
    )

    def run(script, value):
        script = f"import json, sys\ngiven = json.load(sys.stdin)\n{script}\nprint(json.dumps(found))"
        env = os.environ | {"PYTHONPATH": str(folder)}
        output = subprocess.check_output([sys.executable, "-c", script], input=json.dumps(value).encode(), env=env)
        return json.loads(output.splitlines()[-1])

    return run
