"""`safeserve explain`, on short logs written for these tests."""

import gzip
import io
import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from safeserve.cli.main import main
from safeserve.diagnostics.failures import ENTRIES
from safeserve.tools.diagnosis import logs
from safeserve.tools.diagnosis.explain import explain

HEALTHY = [
    "Model intents loaded.",
    "ModuleNotFoundError: No module named 'nvgpu'",
    "UserWarning: Trying to unpickle estimator LogisticRegression from version 1.3.2 when using version 1.2.2.",
    "Setting `pad_token_id` to `eos_token_id`:1 for open-end generation.",
    "Received text: 'my script says RuntimeError: CUDA out of memory, why?'",
    '/127.0.0.1:4242 "POST /predictions/intents HTTP/1.1" 200 503',
]
ASSERT = [
    "Model intents loaded.",
    "Indexing.cu:975: indexSelectLargeIndex: block: [1,0,0], thread: [0,0,0] Assertion `srcIndex < srcSelectDimSize` "
    "failed.",
    "Invoking custom service failed.",
    "Traceback (most recent call last):",
    *["RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"] * 9,
]


def read(data):
    return explain(io.BufferedReader(io.BytesIO(data if isinstance(data, bytes) else "\n".join(data).encode())))


def _timed(lines):
    return [
        f"2025-01-02T03:04:{second:02},000 [INFO ] W-9000-intents_1.0-stdout MODEL_LOG - {line}"
        for second, line in enumerate(lines)
    ]


FORMS = {
    "torchserve": _timed,
    "newest first": lambda lines: _timed(lines)[::-1],
    "cloudwatch csv": lambda lines: ['1735787044000,"' + line.replace('"', '""') + '"' for line in lines],
    "docker json": lambda lines: [json.dumps({"log": line + "\n"}).replace("<", "\\u003c") for line in lines],
    "compose with colours": lambda lines: [
        "\x1b[36mapi_1  |\x1b[0m " + line.replace(" ", " \x1b[1m", 7) for line in lines
    ],
    "one escaped line": lambda lines: [json.dumps({"message": "\n".join(lines)})],
    "syslog": lambda lines: ["#012".join(lines)],
    "windows": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
    "cut gzip": lambda lines: gzip.compress("\n".join(lines).encode())[:-6],
    "stray bytes": lambda lines: b"boot \xff\xfe\n" + "\n".join(lines).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_earliest_cause_beats_the_loudest_error_in_any_form(form):
    found = read(FORMS[form](ASSERT))
    assert (found.root.entry.name, found.root.entry.sticky, found.others) == ("index-out-of-range", True, [])
    assert "srcIndex < srcSelectDimSize" in found.root.hit.text
    assert "cublas" in [each.entry.name for each in found.effects]
    assert read(FORMS[form](HEALTHY)).root is None


def test_of_two_causes_the_earlier_wins_even_if_the_newest_line_comes_first():
    lines = _timed(["OSError: [Errno 28] No space left on device", "SafetensorError: MetadataIncompleteBuffer"])
    assert [read(each).root.entry.name for each in (lines, lines[::-1])] == ["disk-unusable"] * 2


@pytest.mark.parametrize(
    ("lines", "name", "sure"),
    [
        (
            ["compiled successfully", "RuntimeError: Triton Error [CUDA]: device kernel image is invalid"],
            "kernel-image-invalid",
            "likely",
        ),
        (["Setting `pad_token_id` to `eos_token_id`:50256", *ASSERT], "wrong-tokenizer", "likely"),
        (
            ["my-peft-job: start", "my-peft-job: CUDA error: invalid configuration argument"],
            "unmerged-adapter",
            "possible",
        ),
        (["my-peft-job: done", "other-job: CUDA error: invalid configuration argument"], "bad-launch", "likely"),
        (["Input length of input_ids is 90, but `max_length` is set to 20."], "max-length", "certain"),
        (
            ["ERROR health:prefill{size=1}: transport error", "an illegal memory access was encountered"],
            "tgi-health-check",
            "likely",
        ),
        (ASSERT[2:], "cublas", "possible"),
        (
            ["Backend worker process died.", "ImportError: x.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"],
            "extension-abi",
            "certain",
        ),
        (["ImportError: cannot import name 'triton_key' from 'triton.compiler'"], "triton-mismatch", "certain"),
        (["ModuleNotFoundError: No module named 'numpy._core'"], "numpy-pickle", "certain"),
        (
            ["TypeError: LoraConfig.__init__() got an unexpected keyword argument 'use_dora'"],
            "peft-config-newer",
            "likely",
        ),
        (["AttributeError: 'LogisticRegression' object has no attribute 'multi_class'"], "sklearn-pickle", "certain"),
        (
            ["Traceback (most recent call last):", "KeyError: 'colour'", "Load model failed: m, error: Worker died."],
            "unknown-error",
            "unknown",
        ),
        (["Load model failed: m, error: Worker died."], "worker-died", "unknown"),
    ],
)
def test_the_cause_and_how_sure_it_is(lines, name, sure):
    root = read(lines).root
    assert (root.entry.name, root.entry.sure) == (name, sure)


@pytest.mark.parametrize("entry", [each for each in ENTRIES if not each.given], ids=lambda each: each.name)
def test_no_known_failure_is_hidden_behind_another(entry):
    for sign in entry.signs:
        found = read(["x " + sign.replace("*", "7") + " y"])
        assert (found.root or found.others[0]).entry.name == entry.name, sign


def test_one_jobs_cause_does_not_explain_anothers_error():
    found = read(["job-a: CUDA out of memory", "job-b: CUBLAS_STATUS_EXECUTION_FAILED", "job-a: Worker died"])
    assert [(each.hit.job, each.entry.name) for each in (*found.effects, *found.others)] == [
        ("job-a", "worker-died"),
        ("job-b", "cublas"),
    ]


@given(st.integers(200, 900), st.integers(0, 60))
def test_a_line_is_found_and_numbered_wherever_the_blocks_split(block, before):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK", block)
        log = io.BufferedReader(io.BytesIO("\n".join(["très bien"] * before + ASSERT).encode()), buffer_size=37)
        assert explain(log).root.hit.line == before + 2


def test_the_command_reads_a_pipe_and_prints_no_control_codes(tmp_path, capsys):
    data = gzip.compress(b"\x1b]0;title\x07 CUDA out of memory\n")
    done = subprocess.run([harness.BIN / "safeserve", "explain", "-"], input=data, capture_output=True, check=True)
    assert (b"Memory ran out" in done.stdout, b"\x1b" in done.stdout) == (True, False)
    (tmp_path / "log").write_text("\n".join(ASSERT))
    assert main(["explain", str(tmp_path / "log"), "--json"]) == 0
    root = json.loads(capsys.readouterr().out)["root_cause"]
    assert (root["restart_needed"], root["evidence"][0]["line"]) == (True, 2)
    assert main(["explain", str(tmp_path / "missing")]) == 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_causes_no_traceback(unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        command = [harness.BIN / "safeserve", "explain", "-"]
        done = subprocess.run(command, input=b"CUDA out of memory", stdout=closed, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_line_that_the_terminal_cannot_show_is_escaped():
    log = "RuntimeError: device kernel image is invalid in café\n".encode()
    command, env = [harness.BIN / "safeserve", "explain", "-"], {"PYTHONIOENCODING": "ascii"}
    assert b"caf\\xe9" in subprocess.run(command, input=log, env=env, capture_output=True, check=True).stdout


FRAMES = ['  File "/usr/lib/python3/psutil/_pslinux.py", line 1708, in wrapper', "    raise ZombieProcess(self.pid)"]


@pytest.mark.parametrize("form", [each for each in FORMS if each not in ("newest first", "cut gzip")])
@pytest.mark.parametrize(
    "raised",
    ["psutil.ZombieProcess: PID still exists but it's a zombie", "StopIteration", "AssertionError", "my.Oops: no"],
)
def test_any_exception_is_at_least_unknown_and_is_shown(form, raised):
    root = read(FORMS[form](["Model intents loaded.", *FRAMES, raised])).root
    assert (root.entry.name, raised in root.hit.text) == ("unknown-error", True)
    assert read(FORMS[form](["Model intents loaded.", *FRAMES, "Model other loaded."])).root is None


def test_a_java_exception_without_a_message_is_shown():
    lines = ["java.lang.NullPointerException", "\tat org.pytorch.serve.wlm.Model.pollBatch(Model.java:276)"]
    assert read(lines).root.hit.text == lines[0]


@pytest.mark.parametrize("second_model", ["search", "intents"])
def test_incidents_are_kept_apart_and_the_gravest_comes_first(second_model):
    found = read(
        [
            "2025-01-02T03:00:00,000 [INFO ] W-9000-intents_1.0-stdout MODEL_LOG - KeyError: 'colour'",
            f"2025-01-02T03:07:00,000 [ERROR] W-9001-{second_model}_1.0 org.pytorch.serve.wlm.WorkerThread - Failed",
            "org.pytorch.serve.wlm.WorkerInitializationException: Backend worker did not respond in given time",
        ]
    )
    assert (found.root.entry.name, found.root.hit.job) == ("worker-timeout", second_model)
    assert ([each.hit.line for each in found.effects], [each.hit.line for each in found.others]) == ([2], [1])


def test_the_exception_before_a_death_outranks_an_earlier_harmless_one():
    lines = _timed(["KeyError: 'colour'", "ValueError: bad shape", "Backend worker process died."])
    found = read([lines[0].replace("03:04", "02:04"), *lines[1:]])
    assert (found.root.hit.line, found.effects[0].hit.line, found.others[0].hit.line) == (2, 3, 1)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("OSError: [Errno 28] No space left on device: '/.sagemaker/mms/models/model'", "VolumeSizeInGB"),
        ("FileSystemException: /tmp/models/9f2/model.safetensors: No space left on device", "Set TEMP"),
        ("OSError: [Errno 30] Read-only file system: '/home/app/.cache/huggingface'", "HF_HOME"),
        ("OSError: [Errno 28] No space left on device: '/tmp/torchinductor_root/ab'", "cache_dir"),
    ],
)
def test_the_advice_for_a_full_disk_is_for_the_folder_that_is_named(line, advice):
    remedy = read([line]).root.entry.remedy
    assert (advice in remedy, "compile cache" in remedy) == (True, advice == "cache_dir")


def test_safeserves_own_error_is_the_cause():
    cause = "/opt/ml/model/code/inference.py defines transform_fn, which leaves no place for ours."
    lines = ["safeserve: loading ./m", "safeserve: error: request a1 failed with 503 unavailable: No."]
    found = read([*lines, f"2026-01-02T10:00:00 safeserve: error: {cause}"])
    assert (found.root.entry.cause, found.root.entry.sure, found.root.hit.line) == (cause, "certain", 3)
    assert read(lines).root.hit.line == 2
    in_json = json.dumps({"time": "2026-01-02T10:00:00.000+00:00", "level": "error", "message": cause, "model": "m"})
    assert read([in_json]).root.entry.cause == cause


def test_a_known_cause_in_safeserves_own_error_keeps_its_remedy():
    found = read(["safeserve: error: the model cannot serve: CUDA out of memory"])
    assert found.root.entry is read(["CUDA out of memory"]).root.entry
