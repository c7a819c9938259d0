"""With no torch, every family gives its library's answers in every task, though it has never seen the model."""

import pytest

import generators
import installs
import models
import natives
from references import assert_close

FAMILIES = [row for row in natives.ENCODERS if ":" not in row]
# The two installs have the same files, so the second takes each family and each task, but not each pair of them.
CASES = [
    *(("wheel", row, head) for row, head in natives.CASES if row in FAMILIES),
    *(
        ("git", row, natives.ENCODERS[row][2][place % len(natives.ENCODERS[row][2])])
        for place, row in enumerate(FAMILIES)
    ),
]


def assert_proven_on_numpy(server):
    status = server.wait()
    assert (status["mode"], status["proof"], status["stack"]["torch"]) == ("native", "numpy", None)
    assert not [each for each in status["warnings"] if "NumPy" in each]  # It runs on the kernels.


def test_both_installs_get_every_task():
    assert {head for way, _, head in CASES if way == "git"} == set(natives.HEADS)


@pytest.mark.parametrize(("way", "row", "head"), CASES)
def test_an_encoder(way, row, head, shared_folder, tmp_path):
    install, folder = installs.installed(shared_folder, way), natives.save(tmp_path / "m", row, head)
    with install.serve(tmp_path, folder) as server:
        asked = list(natives.asked_of_the_library(folder, head))
        assert_proven_on_numpy(server)
        for body, expected in asked:
            assert_close(server.post(body).json(), expected)


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.parametrize("family", generators.NATIVE)
def test_a_generator(way, family, shared_folder, tmp_path):
    install, folder = installs.installed(shared_folder, way), generators.save_native(tmp_path / "m", family)
    with install.serve(tmp_path, folder) as server:
        library = models.Reference(folder)
        assert_proven_on_numpy(server)
        for prompt in generators.PROMPTS[:3]:
            body = {"inputs": prompt, "max_new_tokens": 12, "details": True, "return_full_text": False}
            [answer] = server.post(body).json()
            ids = [token["id"] for token in answer["details"]["tokens"]]
            library.compare(prompt, ids, answer["generated_text"], max_new_tokens=12)
