"""The mode native on real TorchServe: its starts, its processes, and the faults that may only cost time."""

import os
import signal
import zipfile

import psutil
import pytest

import generators
import harness
import hosts
import models
import safeserve
from answers import assert_all_right, assert_right
from safeserve.cli.main import main
from safeserve.engine.native.kernels import levels
from safeserve.engine.native.kernels.library import best_library
from safeserve.supervisor.processes import Processes

pytestmark = pytest.mark.skipif(not best_library(), reason="the kernels do not run on this CPU")
TEXTS = models.texts(40)
NO_COMPILER = {"CXX": "/nonexistent"}


def heavy_libraries(server):
    """In the processes below the worker. TorchServe imports torch into the worker itself."""
    found = set()
    for member in server.find("model_service_worker").children(recursive=True):
        try:
            paths = " ".join(each.path for each in member.memory_maps())
        except psutil.NoSuchProcess:
            continue
        found |= {name for name in ("libtorch", "/sklearn/") if name in paths}
    return found


def answers_after(calls):
    count = len(calls)
    harness.wait_for(lambda: len(calls) > count + 20, 120, "more answers")


@pytest.fixture(scope="module")
def warm_cache(demo, tmp_path_factory):
    """A first start goes from eager to native under load, and then torch's processes leave."""
    home = tmp_path_factory.mktemp("cold")
    flags = ["--cache-dir", home / "cache"]
    with harness.safeserve(demo, home, *flags) as server:
        server.wait()
        with harness.load(server.port, 1, TEXTS) as calls:
            status = server.wait(settled=True)
            answers_after(calls)
        assert (status["mode"], status["precision"], status["restarts"]) == ("native", "int16", 0)
        assert "runs in the mode eager" in server.log
        assert_all_right(demo, calls)
        harness.wait_for(lambda: not heavy_libraries(server), 20, "torch to leave")
    return flags


@pytest.fixture
def server(demo, warm_cache, tmp_path):
    with harness.safeserve(demo, tmp_path, *warm_cache, "--threads=2") as server:
        assert server.wait()["mode"] == "native"
        yield server


def cached_files(flags):
    """The answers and the weights."""
    return sorted(flags[-1].rglob("*.arrays"), key=lambda path: path.stat().st_size)


def test_a_second_start_needs_no_torch_and_neither_do_killed_engines_or_damaged_weights(server, demo, warm_cache):
    hosts.assert_serves(server, demo)
    weights = cached_files(warm_cache)[-1]

    def overwrite(_):
        with weights.open("r+b") as file:
            file.seek(-5_000_000, os.SEEK_END)
            file.write(b"\x3f" * 4_000_000)

    with harness.load(server.port, 4, TEXTS) as calls:
        for fault in (lambda pid: os.kill(pid, signal.SIGKILL), overwrite):
            answers_after(calls)
            before = server.status()
            fault(before["engine_pid"])
            server.wait(restarts=before["restarts"] + 1, mode="native")
        answers_after(calls)
    os.truncate(weights, 1000)
    assert_right(demo, TEXTS[0], server.post({"inputs": TEXTS[0]}).json()[0])
    assert_all_right(demo, calls)
    assert (server.status()["mode"], heavy_libraries(server)) == ("native", set())
    assert "runs in the mode eager" not in server.log


@pytest.mark.slow
def test_without_its_files_a_lost_engine_is_replaced_by_eager_and_native_comes_back(server, demo, warm_cache):
    before = server.status()
    for path in cached_files(warm_cache):
        os.truncate(path, path.stat().st_size // 2)
    with harness.load(server.port, 1, TEXTS) as calls:
        after = server.wait(restarts=1, settled=True)
        answers_after(calls)
    assert_all_right(demo, calls)
    assert "its stored answers are damaged" in server.log
    assert [after[key] for key in ("mode", "precision", "model_version")] == [
        "native",
        before["precision"],
        before["model_version"],
    ]


def test_a_native_engine_that_crashes_on_a_request_gives_way_to_eager(demo, warm_cache, tmp_path):
    with harness.safeserve(demo, tmp_path, *warm_cache, "--compile=native,eager") as server:
        engine = server.wait()["engine_pid"]
        os.kill(engine, signal.SIGSTOP)
        with harness.load(server.port, 1, TEXTS) as calls:
            server.wait(open_requests=1)
            for number in (signal.SIGSEGV, signal.SIGCONT):
                os.kill(engine, number)
            status = server.wait(mode="eager", settled=True)
        assert_all_right(demo, calls)
        assert (status["attempts"][0]["outcome"], "SIGSEGV" in status["attempts"][0]["cause"]) == ("dropped", True)


def test_a_generator_takes_two_engines_at_its_first_start_and_no_torch_after_that(tmp_path, monkeypatch):
    folder, started, begin = generators.save_native(tmp_path / "m", "qwen3"), [], Processes.start
    monkeypatch.setattr(Processes, "start", lambda *given: started.append(given[2].mode) or begin(*given))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with safeserve.load(folder, cache_dir=tmp_path / "cache", wait_for_compile=True):
        assert started == ["eager", "native"]

    for heavy in ("torch", "transformers"):
        (tmp_path / f"{heavy}.py").write_text("raise SystemExit('it was imported')")
    flags, reference = ["--server=builtin", "--cache-dir", tmp_path / "cache"], models.Reference(folder)
    with harness.safeserve(folder, tmp_path, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.wait()["mode"] == "native"
        for beams in (1, 3):
            [answer] = server.post({"inputs": "my card", "max_new_tokens": 6, "num_beams": beams}).json()
            ids = reference.generate("my card", max_new_tokens=6, num_beams=beams)[0]
            assert answer["generated_text"] == "my card" + reference.tokenizer.decode(ids)
        chat = {"messages": [{"role": "user", "content": "my card"}], "max_tokens": 4, "temperature": 0.9, "top_p": 0.5}
        reply = server.post(chat | {"response_format": {"type": "json_object"}}, "/v1/chat/completions").json()
        assert reply["choices"][0]["message"]["content"].startswith("{")


def test_an_archive_starts_natively_with_no_compiler_and_no_cache(demo, tmp_path):
    assert main(["package", str(demo), "-o", str(tmp_path / "m.mar"), "--no-compare"]) == 0
    carried = {name.rpartition("/")[2] for name in zipfile.ZipFile(tmp_path / "m.mar").namelist()}
    assert carried >= {"answers.arrays", *(level.library.name for level in levels.LEVELS)}
    with harness.safeserve(tmp_path / "m.mar", tmp_path, "--cache-dir=/proc/none", env=NO_COMPILER) as server:
        status = server.wait()
        assert (status["mode"], status["precision"], status["settled"]) == ("native", "int16", True)
        hosts.assert_serves(server, demo)
        assert not heavy_libraries(server)
