"""On real TorchServe: a compile that goes wrong in any way leaves right answers, and its cause in the status."""

import shutil

import pytest

import harness
import models
from answers import assert_all_right, assert_right
from paths import FAULTS

CAUSES = {
    "backends:invalid_image": "device kernel image is invalid",
    "backends:segfault": "SIGSEGV",
    "backends:hang": "it hung",
    "backends:wrong": "wrong numbers",
    "backends:wrong_at_batch_1": "wrong numbers for 1 text of",
    "backends:slow": "slower than eager",
    "backends:nothing": "compiling did nothing",
    "backends:misspelt": "cannot import the backend",
}


@pytest.fixture(scope="module")
def fallen(tiny, tmp_path_factory):
    """One server falls through every bad backend and then through the stock modes, with no compiler, under load."""
    home = tmp_path_factory.mktemp("fallen")
    flags = [
        "--compile",
        ",".join([*CAUSES, "aot", "default", "eager"]),
        "--hang-timeout=4",
        f"--cache-dir={home}/cache",
    ]
    env = {"PYTHONPATH": str(FAULTS), "CXX": "/nonexistent"}
    with harness.safeserve(tiny, home, *flags, env=env) as server:
        server.wait()
        with harness.load(server.port, 1, models.texts(40)) as calls:
            status = server.wait(settled=True)
        harness.wait_for(lambda: "Cause and remedy" in server.log, 10, "the ladder's table")
        yield status, calls, server.log


def test_every_request_is_answered_by_eager_meanwhile(fallen, tiny):
    status, calls, _ = fallen
    assert (status["mode"], status["restarts"]) == ("eager", 0)
    assert_all_right(tiny, calls)


@pytest.mark.parametrize(("mode", "cause"), [*CAUSES.items(), *((mode, "C++ compiler") for mode in ("aot", "default"))])
def test_the_cause_and_a_remedy_are_in_the_status_and_on_one_log_line(fallen, mode, cause):
    status, _, log = fallen
    [attempt] = [each for each in status["attempts"] if each["mode"] == mode]
    assert attempt["outcome"] == ("failed" if mode in CAUSES else "skipped")
    assert cause in attempt["cause"]
    assert attempt["remedy"]
    [line] = [line for line in log.splitlines() if f"warning: {mode} {attempt['outcome']}" in line]
    assert attempt["cause"].rstrip(".") in line
    assert attempt["remedy"] in line


def test_a_compile_that_the_environment_has_switched_off_is_not_taken_for_one(tiny, tmp_path):
    with harness.safeserve(tiny, tmp_path, "--compile=default,eager", env={"TORCHDYNAMO_DISABLE": "1"}) as server:
        status = server.wait(settled=True)
        assert status["mode"] == "eager"
        assert "compiling did nothing" in status["attempts"][0]["cause"]
        assert_right(tiny, "my card", server.post({"inputs": "my card"}).json()[0])


@pytest.mark.parametrize(
    ("name", "text", "flags", "imported"),
    [
        ("safeserve.json", '{"compile": "mine:backend,eager"}', [], False),
        ("safeserve.json", '{"compile": "mine:backend,eager"}', ["--trust-remote-code"], True),
        ("model-config.yaml", "pt2: mine.backend,eager", [], False),
    ],
)
def test_a_backend_that_the_model_names_is_imported_only_if_it_is_trusted(tiny, tmp_path, name, text, flags, imported):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).write_text(text)
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    with harness.safeserve(folder, tmp_path, "--server=builtin", *flags) as server:
        attempt = server.wait(settled=True)["attempts"][0]
    assert (tmp_path / "imported").exists() == imported
    assert (attempt["outcome"] == "skipped" and "trust_remote_code" in attempt["remedy"]) != imported
