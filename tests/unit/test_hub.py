"""What is asked of the Hub, and what its failures are called. Its client is replaced."""

import huggingface_hub
import pytest

from safeserve.archives import source
from safeserve.checkpoint import hub
from safeserve.core.errors import FatalError


@pytest.mark.parametrize(
    ("error", "cause"),
    [("GatedRepoError", "gated"), ("RepositoryNotFoundError", "HF_TOKEN"), ("RevisionNotFoundError", "revision")],
)
def test_a_failure_keeps_its_cause(monkeypatch, error, cause):
    def fail(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind, "401 Client Error.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(FatalError, match=cause):
        hub.download("owner/name")


@pytest.mark.parametrize(("model", "first"), [("owner/name@v2", ("owner/name", "v2")), ("bare", ("bare", None))])
def test_the_second_download_is_of_the_first_ones_commit(monkeypatch, tmp_path, model, first):
    asked = []
    monkeypatch.setenv("HF_MODEL_ID", "bare")
    monkeypatch.setattr(source, "inspect", lambda folder: folder)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: asked.append((name, revision)) or tmp_path
    )
    with source.open_model(model) as opened:
        assert opened.name == first[0].rpartition("/")[2]
    assert asked == [first, (first[0], tmp_path.name)]
