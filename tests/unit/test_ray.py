"""What is asked of Ray Serve. No Ray is started here."""

import pytest

from safeserve import ray
from safeserve.core.errors import FatalError


def test_a_key_that_cannot_be_checked_is_refused_by_the_application_and_by_a_replica(monkeypatch):
    deployment = ray.app({"model": "owner/name"})._bound_deployment
    monkeypatch.setenv("SAFESERVE_API_KEY", "secret")
    with pytest.raises(FatalError, match="cannot check it"):
        ray.app({"model": "owner/name"})
    with pytest.raises(FatalError, match="cannot check it"):
        deployment.func_or_class("/missing", *deployment.init_args[1:])


def test_a_folder_never_turns_into_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/router").mkdir(parents=True)
    names = ["runs/router", "runs/missing", "owner/name", "s3://bucket/m.mar"]
    given = [ray.app({"model": name})._bound_deployment.init_args[0] for name in names]
    assert given == [f"{tmp_path}/runs/router", f"{tmp_path}/runs/missing", *names[2:]]


def test_a_replica_uses_no_gpu_that_it_has_not_reserved_and_the_queue_has_an_end():
    plain, on_gpus = (ray.app({"model": "a/b", **more})._bound_deployment for more in ({}, {"num_gpus": 1}))
    assert (plain.init_args[2].get("device"), on_gpus.init_args[2].get("device")) == ("cpu", None)
    assert plain.max_queued_requests == 1024
