import gc
import os
import sys

import hypothesis
import pytest

from paths import FAULTS, ROOT

pytest.register_assert_rewrite(
    "answers", "builtin", "cases", "generators", "hosts", "natives", "references", "saved_models"
)

pytest_plugins = ["fake_aws", "mirror"]

NO_AWS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("fuzz", deadline=None, database=None, max_examples=20_000)
hypothesis.settings.register_profile("quick", hypothesis.settings.get_profile("seeded"), max_examples=20)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Walking torch's objects in every collection would double the time that a tokenizer takes to load."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The quick tests must start no compiler, so they and their fixtures find none."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.parent.name in ("unit", "engine"):
            patch.setenv("CC", "/nonexistent")
            patch.setenv("CXX", "/nonexistent")
        return (yield)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same for every worker of one run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def _shared_builds(shared_folder):
    (shared_folder / "builds").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARED_BUILDS", str(shared_folder / "builds"))
        patch.setenv("PATH", str(ROOT / "tests/support/shared_builds"), prepend=":")
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Or every build first compiles a trial for each vector width.
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_imports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(FAULTS), prepend=":")
        patch.setenv("QUICK_IMPORTS", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_settings_and_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SAFESERVE_")]:
            patch.delenv(name)
        patch.setenv("SAFESERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SAFESERVE_THREADS", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in NO_AWS.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def gpu(monkeypatch):
    """The fake GPU, for engines in the test's own process."""
    monkeypatch.syspath_prepend(FAULTS)
    import fake_gpu

    from safeserve.engine import device

    monkeypatch.setattr(device, "torch", device.torch)  # so that it is put back
    fake_gpu.install(device)
    with fake_gpu.places():
        yield device.Cuda(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer BERT classifier."""
    import models

    return models.save_classifier(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def archive(tiny, tmp_path_factory):
    """The tiny classifier at version 0. It starts in the mode native."""
    from safeserve.cli.main import main

    path = tmp_path_factory.mktemp("archive") / "tiny.mar"
    assert main(["package", str(tiny), "-o", str(path), "--model-version=0", "--no-compare"]) == 0
    return path


@pytest.fixture(scope="session")
def demo(shared_folder):
    """The README's SetFit model, on all-MiniLM-L6-v2. The workers of one run share it."""
    import filelock

    sys.path.append(str(ROOT / "scripts"))
    folder = shared_folder / "trained" / "demo"
    with filelock.FileLock(folder.parent.with_suffix(".lock")):
        if not folder.exists():
            import train_demo

            train_demo.train(str(folder))
    return folder


@pytest.fixture(scope="session")
def shallow(demo, tmp_path_factory):
    """The demo with only its first layer, for torch's compilers, whose time grows with every layer."""
    from setfit import SetFitModel

    model = SetFitModel.from_pretrained(str(demo))
    bert = model.model_body[0].auto_model
    bert.encoder.layer, bert.config.num_hidden_layers = bert.encoder.layer[:1], 1
    model.generate_model_card = str
    model.save_pretrained(folder := tmp_path_factory.mktemp("models") / "shallow")
    return folder
