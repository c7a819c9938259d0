"""What is asked of the Hub, and what its failures are called. The real client calls a local mirror."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from huggingface_hub import constants

from mirror import NEW, OLD
from safeserve.archives import source
from safeserve.checkpoint import hub
from safeserve.core.errors import FatalError


def files(folder):
    return {str(each.relative_to(folder)): each.read_text().split()[1] for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [((403, "GatedRepo"), "gated"), ((404, "RepoNotFound"), "HF_TOKEN"), ((404, "RevisionNotFound"), "revision")],
)
def test_a_failure_keeps_its_cause(mirror, refusal, cause):
    mirror.refusal = refusal
    with pytest.raises(FatalError, match=cause):
        hub.download("owner/name")


@pytest.mark.parametrize(("model", "name", "commit"), [("owner/name@v2", "name", NEW), ("bare", "bare", OLD)])
def test_a_mirror_without_tree_listings_gives_the_named_revision(mirror, monkeypatch, model, name, commit):
    opened = []
    monkeypatch.setenv("HF_MODEL_ID", "bare")
    monkeypatch.setattr(source, "inspect", opened.append)
    with source.open_model(model) as found:
        assert found.name == name
    assert files(opened[0]) == dict.fromkeys(["model.safetensors", "config.json", "1_Pooling/config.json"], commit)


def test_every_file_is_of_one_commit_though_the_branch_moves(mirror):
    mirror.moves = {"main": NEW}
    assert set(files(hub.download("owner/name")).values()) == {OLD}


@pytest.mark.parametrize(
    ("offered", "left"),
    [
        (["pytorch_model.bin"], []),
        (["pytorch_model.bin", "model_head.safetensors"], []),
        (["adapter_model.safetensors", "adapter_model.bin"], ["adapter_model.bin"]),
        (["model.safetensors", "pytorch_model.bin"], ["pytorch_model.bin"]),
        (["model.safetensors", "2_Dense/config.json", "2_Dense/pytorch_model.bin"], []),
    ],
)
def test_pickled_weights_are_fetched_only_where_there_are_no_others(mirror, offered, left):
    mirror.files = ["config.json", *offered]
    assert set(files(hub.download("owner/name"))) == set(mirror.files) - set(left)


@pytest.mark.parametrize("revision", [None, "v2", OLD])
def test_a_model_that_was_fetched_starts_while_the_hub_is_down(mirror, revision):
    mirror.moves = {"main": NEW, "v2": OLD}
    folder = hub.download("owner/name", revision=revision)
    mirror.refusal = (500, "")
    assert hub.download("owner/name", revision=revision) == folder


@pytest.mark.parametrize("revision", [None, OLD])
@pytest.mark.parametrize("lost", ["1_Pooling/config.json", "model.safetensors"])
def test_a_download_that_was_cut_short_is_refused_and_then_finished(mirror, tmp_path, lost, revision):
    mirror.lost = [lost]
    with pytest.raises(FatalError, match="the Hub did not give it"):
        hub.download("owner/name", revision=revision)
    assert list(tmp_path.rglob("model.safetensors")) == []
    mirror.lost = []
    assert lost in files(hub.download("owner/name", revision=revision))


def test_an_index_does_not_pass_for_the_shards_that_it_lists(mirror):
    shard = "pytorch_model-00001-of-00001.bin"
    mirror.files = ["config.json", "pytorch_model.bin.index.json", shard]
    mirror.bodies = {"pytorch_model.bin.index.json": json.dumps({"weight_map": {"weight": shard}}).encode()}
    assert (hub.download("owner/name") / shard).exists()


def test_a_repository_without_a_model_says_so(mirror):
    mirror.files = ["README.md"]
    with pytest.raises(FatalError, match=r"no config\.json"):
        hub.download("owner/name")


@pytest.mark.parametrize("outage", ["offline", "429"])
def test_what_another_program_has_half_fetched_is_not_served(mirror, monkeypatch, outage):
    for name in ("config.json", "model.safetensors"):  # as AutoModel leaves a sentence model
        huggingface_hub.hf_hub_download("owner/name", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    mirror.refusal = (429, "")
    for fetch in (hub.download, lambda name: hub.cached_or_fetched(name, None)):
        with pytest.raises(FatalError, match=f"may be incomplete.*name its folder: .*{OLD}"):
            fetch("owner/name")


def test_an_adapters_base_that_is_half_fetched_is_completed(mirror):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/name", name)
    assert "1_Pooling/config.json" in files(hub.cached_or_fetched("owner/name", None))


def test_a_file_that_has_left_the_cache_is_missed(mirror):
    shutil.rmtree(hub.download("owner/name") / "1_Pooling")
    mirror.refusal = (500, "")
    with pytest.raises(FatalError, match="did not give it"):
        hub.download("owner/name")


def test_a_newer_commit_that_is_half_fetched_does_not_replace_a_whole_one(mirror):
    whole, mirror.branches["main"] = hub.download("owner/name"), NEW
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/name", name)
    mirror.refusal = (500, "")
    assert hub.download("owner/name") == whole


def test_the_clients_own_download_counts_and_only_the_client_writes_its_refs(mirror, tmp_path):
    mirror.has_trees = True
    whole = huggingface_hub.snapshot_download("owner/name")
    hub.download("owner/name", revision="v2")
    assert (tmp_path / "hub/models--owner--name/refs/v2").read_text() == NEW
    mirror.has_trees, mirror.branches["v3"] = False, "c" * 40
    hub.download("owner/name", revision="v3")
    assert not (tmp_path / "hub/models--owner--name/refs/v3").exists()
    mirror.refusal = (500, "")
    assert str(hub.download("owner/name")) == whole


def test_a_hub_that_never_answers_does_not_hold_up_a_cached_model(mirror, monkeypatch):
    folder, mirror.stalls = hub.download("owner/name"), True
    monkeypatch.setattr(hub, "_PATIENCE_WITH_A_COPY", 0.2, raising=False)
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(hub.download, "owner/name")
        try:
            assert fetching.result(30) == folder
        finally:
            mirror.closing.set()


def test_a_named_revision_outranks_the_toolkits_variables(mirror, monkeypatch):
    monkeypatch.setenv("HF_MODEL_ID", "owner/name")
    assert hub.download("owner/name", revision="v2").name == NEW
    monkeypatch.setenv("HF_MODEL_REVISION", "v2")
    assert (hub.download("owner/name").name, hub.download("owner/name", revision="main").name) == (NEW, OLD)
