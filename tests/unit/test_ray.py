"""What is asked of Ray Serve. No Ray is started here."""

from safeserve import ray


def options_of(**args):
    return ray.app(args)._bound_deployment.init_args[0]


def test_the_replicas_get_a_digest_of_the_key_and_never_the_key(monkeypatch):
    assert options_of(model="owner/name").key_digest is None
    monkeypatch.setenv("SAFESERVE_API_KEY", "secret")
    options = options_of(model="owner/name")
    assert (len(options.key_digest), "secret" in repr(options)) == (32, False)


def test_a_folder_never_turns_into_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/router").mkdir(parents=True)
    names = ["runs/router", "runs/missing", "owner/name", "s3://bucket/m.mar"]
    given = [model for name in names for model in options_of(model=name).models.values()]
    assert given == [f"{tmp_path}/runs/router", f"{tmp_path}/runs/missing", *names[2:]]


def test_a_replica_uses_no_gpu_that_it_has_not_reserved_and_the_queue_has_an_end():
    devices = [options_of(model="a/b", **more).defaults.get("device") for more in ({}, {"num_gpus": 1})]
    assert (devices, ray.app({"model": "a/b"})._bound_deployment.max_queued_requests) == (["cpu", None], 1024)
