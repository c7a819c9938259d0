"""SageMaker's Hugging Face 2.1.0 stack from its real pins: real MMS, the real toolkit, and no safeserve installed."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
import tokenizers
import transformers
from sentence_transformers.sentence_transformer.modules import CNN, Dense, Normalize, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from setfit import SetFitHead
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import drivers
import generators
import harness
import hosts
import models
import natives
from local import Local
from paths import ANY_SPEED, ROOT
from references import assert_close
from safeserve.aws import images
from safeserve.engine.device import Device
from saved_models import close
from sentence_models import from_sparse, load, save, static, to_old_layout, transformer

pytestmark = pytest.mark.old_stack
OLD = ROOT / ".venv-old/bin/python"
TEXTS = models.texts(12)

NEWER_FAMILIES = ("albert", "deberta-v2", "modernbert", "nomic_bert", "gte", "gemma3_text", "llama", "qwen2", "qwen3")

TRAIN = """
import json, sys
from setfit import SetFitModel
folder, texts = sys.argv[1], json.loads(sys.argv[2])
kinds = {
    "logistic": {},
    "liblinear": {"head_params": {"solver": "liblinear"}},
    "cholesky": {"head_params": {"solver": "newton-cholesky"}},
    "multi-label": {"head_params": {"multi_class": "multinomial"}, "multi_target_strategy": "one-vs-rest"},
    "torch": {"use_differentiable_head": True, "head_params": {"out_features": 3}},
}
found = {}
for kind, options in kinds.items():
    model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", labels=list("abc"), **options)
    if kind != "torch":
        targets = [[n % 2, n % 3 == 0, n > 5] if kind == "multi-label" else n % 3 for n in range(len(texts))]
        model.model_head.set_params(**{"estimator__C" if kind == "multi-label" else "C": 100})
        model.model_head.fit(model.encode(texts), targets)
    model.generate_model_card = str
    model.save_pretrained(f"{folder}/{kind}")
    found[f"{folder}/{kind}"] = model.predict_proba(texts).tolist()
print(json.dumps(found))
"""
PREDICT = """
import json, pathlib, sys
from safeserve.core.errors import FatalError
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.engine.main import start_engine
from safeserve.ipc.messages import ModelSpec, Plan
texts, found = json.loads(sys.argv[1]), {}
for folder in sys.argv[2:]:
    try:
        scheduler = start_engine(ModelSpec(pathlib.Path(folder), Settings(precision="float32")), Plan("eager"), int)[0]
    except FatalError as error:
        found[folder] = str(error)
        continue
    scheduler.add({1: Job(texts, [ClassifyOptions(top_k=None, ranked=False)] * len(texts))})
    found[folder] = [[score for _, score in each.scores] for each in scheduler.step().outcomes[1].predictions]
print(json.dumps(found))
"""


def run(python, script, *arguments):
    script = f"import sys; sys.path.append({str(ROOT / 'handler')!r})\n{script}"
    return json.loads(subprocess.check_output([python, "-c", script, *map(str, arguments)]).splitlines()[-1])


def stock_image(home, **env):
    return hosts.toolkit("huggingface", home, OLD, **{"HF_HUB_OFFLINE": "1"} | env)


@pytest.mark.parametrize(
    ("mode", "model", "env"),
    [
        ("native", "demo", {"CXX": "/nonexistent"}),
        pytest.param("default", "shallow", {"SAFESERVE_COMPILE": "default"} | ANY_SPEED, marks=pytest.mark.slow),
    ],
)
def test_todays_setfit_is_native_without_a_compiler_and_compiles_with_one(request, tmp_path, mode, model, env):
    demo = request.getfixturevalue(model)
    hosts.unpacked(demo, tmp_path)
    with stock_image(tmp_path, SAFESERVE_CACHE_DIR=str(tmp_path / "cache"), **env) as server:
        hosts.assert_serves(server, demo)
        status = server.wait(1200, settled=True)
        assert (status["stack"]["torch"][:5], status["mode"]) == ("2.1.0", mode), status["attempts"]
        assert ("runs in the mode eager" in server.log) == (mode != "native")
        hosts.assert_serves(server, demo)


@pytest.mark.slow
def test_each_familys_archive_starts_natively(tmp_path):
    cases, expected = [], []
    for family, head, body in (
        ("roberta", "MaskedLM", {"inputs": "It's my <mask>, isn't it?"}),
        ("xlm-roberta", "TokenClassification", {"inputs": " ".join(TEXTS), "aggregation_strategy": "simple"}),
        ("mpnet", "SequenceClassification", {"inputs": TEXTS}),
        *((row, "SequenceClassification", {"inputs": TEXTS}) for row in NEWER_FAMILIES),
    ):
        expected.append(Local(folder := natives.save(tmp_path / family, family, head))(body))
        natives.record(folder)
        cases.append((str(folder), body))
    assert_close(run(OLD, NATIVELY, json.dumps(cases)), expected, 1e-3)


def test_modernbert_serves_natively_though_the_image_has_never_heard_of_it_and_survives_a_crash(tmp_path):
    folder = natives.save(tmp_path / "saved", "modernbert", "SequenceClassification")
    expected = Local(folder)({"inputs": TEXTS})
    hosts.unpacked(folder, tmp_path)
    with stock_image(tmp_path, SAFESERVE_CACHE_DIR=str(tmp_path / "cache"), CXX="/nonexistent") as server:
        status = server.wait(300, settled=True)
        assert status["mode"] == "native"
        assert_close(server.post({"inputs": TEXTS}).json(), expected)
        os.kill(status["engine_pid"], signal.SIGSEGV)
        harness.wait_for(lambda: "runs in the mode eager" in server.log, 120, "the eager mode")
        assert_close(server.post({"inputs": TEXTS}).json(), expected)
        assert "transformers 4.37.0 cannot load this model, so the eager mode runs on NumPy" in server.log
        status = server.wait(120, settled=True)
        assert (status["mode"], status["restarts"]) == ("native", 1)


TOKENIZE = """
import json, sys, tokenizers
from safeserve.checkpoint import older_tokenizers
found = []
for described in json.loads(sys.argv[1]):
    older_tokenizers.rewrite(described)
    try:
        found.append(tokenizers.Tokenizer.from_str(json.dumps(described)).encode("ab  a b").ids)
    except Exception:
        found.append(None)
print(json.dumps(found))
"""


def test_the_tokenizers_that_are_called_unreadable_are_those_that_the_old_library_gets_wrong():
    def described(merges=(("a", "b"),), normalizer=None, split=True, **options):
        words = ["a", "b", "ab", "▁", "▁▁", " ", "a ", "▁ab", "Ġ"]
        model = tokenizers.models.BPE({word: row for row, word in enumerate(words)}, list(merges), **options)
        built = tokenizers.Tokenizer(model)
        built.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=split)
        if normalizer:
            built.normalizer = normalizer
        return json.loads(built.to_str()), built.encode("ab  a b").ids

    files, expected = zip(
        described(),
        described(ignore_merges=True),
        described([("a", " ")]),
        described([("▁", "▁")], split=False),
        described(normalizer=tokenizers.normalizers.ByteLevel()),
        strict=True,
    )
    same = [found == ids for found, ids in zip(run(OLD, TOKENIZE, json.dumps(files)), expected, strict=True)]
    assert same == [images.why_unreadable_in_old_image(each) is None for each in files] == [True, *[False] * 4]


NATIVELY = f"""
import json, pathlib, sys
sys.path.append({str(ROOT / "tests/support")!r})
from local import Local, Plan
print(json.dumps([Local(pathlib.Path(folder), Plan("native"))(body) for folder, body in json.loads(sys.argv[1])]))
"""


GUARDED = """
import dataclasses, json, sys
import safeserve
from setfit import SetFitModel
model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
encoder = model.model_body[0].auto_model.encoder
encoder.layer = encoder.layer[:1]  # A compile takes longer with every layer.
texts = json.loads(sys.argv[1])
model.model_head.fit(model.encode(texts), [place % 2 for place in range(len(texts))])
before = model.predict_proba(texts)
report = safeserve.compile(model)
after = [model.predict_proba([text])[0] for text in texts]
print(json.dumps([dataclasses.asdict(report), max(float((a - b).abs().max()) for a, b in zip(after, before))]))
"""


@pytest.mark.parametrize("compiler", [pytest.param(True, marks=pytest.mark.slow), False])
def test_safeserve_compile_in_a_handler_of_ones_own(monkeypatch, compiler):
    for name, value in (ANY_SPEED if compiler else {"CXX": "/nonexistent"}).items():
        monkeypatch.setenv(name, value)
    report, error = run(OLD, GUARDED, json.dumps(TEXTS))
    assert error < 1e-4
    assert (report["mode"], report["compiled_calls"]) == (("default", len(TEXTS)) if compiler else ("eager", 0)), report


def test_the_repair_makes_triton_2_1_build_kernels_for_cuda_11(tmp_path):
    install = ["install", "-q", "--target", tmp_path / "nvcc", "nvidia-cuda-nvcc-cu11==11.8.89"]
    subprocess.run([OLD, "-m", "pip", *install], check=True)
    env = drivers.fake_driver(tmp_path, sm=75, version="470.57.02", cuda=11040) | {"PYTHONPATH": str(tmp_path / "nvcc")}
    repair = drivers.find_repair(OLD, env)
    assert list(repair) == ["TRITON_PTXAS_PATH"]
    assert drivers.build_cubin(OLD, 75, tmp_path / "before", {}) == (75, "12.1")
    assert drivers.build_cubin(OLD, 75, tmp_path / "after", repair) == (75, "11.8")


@pytest.mark.slow
def test_a_users_own_hooks_keep_working(demo, tmp_path):
    folder = shutil.copytree(demo, tmp_path / "theirs")
    (folder / "code").mkdir()
    (folder / "code/inference.py").write_text(hosts.HOOKS)
    hosts.unpacked(folder, tmp_path, "--compile=off")
    with stock_image(tmp_path) as server:
        hosts.assert_hooks_apply(server, "POLICY")


def test_a_model_that_cannot_load_answers_503_with_the_cause(tiny, tmp_path):
    hosts.unpacked(tiny, tmp_path)
    with stock_image(tmp_path, HF_TASK="text-generation") as server:
        reply = server.post({"inputs": "a"})
        assert (reply.status, "The task is set to text-generation" in reply.json()["error"]) == (503, True)


@pytest.mark.slow
def test_distilgpt2_saved_by_todays_transformers_generates_natively(tmp_path):
    reference = models.Reference(models.downloaded(models.DISTILGPT2))
    for part in (reference.model, transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2)):
        part.save_pretrained(tmp_path / "saved")
    hosts.unpacked(tmp_path / "saved", tmp_path)
    with stock_image(tmp_path, HF_TASK="text-generation") as server:
        status = server.wait(300, settled=True)
        assert (status["mode"], status["layout"]) == ("native", "pooled"), status["attempts"]
        for text, more in ((TEXTS[0], {}), ("The capital of France is", {}), ("Once upon", {"num_beams": 3})):
            [answer] = server.post({"inputs": text, "parameters": {"max_new_tokens": 12, **more}}).json()
            ids = reference.generate(text, max_new_tokens=12, **more)[0]
            assert answer == {"generated_text": text + reference.tokenizer.decode(ids)}
        assert server.post({"inputs": "a", "max_new_tokens": 3, "temperature": 0.7, "top_p": 0.9}).status == 200
        assert server.post({"inputs": "a", "stream": True}).status == 400


def test_llama_is_batched_natively(tmp_path):
    folder = generators.save_native(
        tmp_path / "m", "llama", rope_parameters={"rope_type": "default", "rope_theta": 1e3}
    )
    hosts.unpacked(folder, tmp_path)
    with stock_image(tmp_path) as server:
        assert server.wait(300, settled=True)["mode"] == "native", server.status()["attempts"]
        replies = server.post({"inputs": TEXTS, "max_new_tokens": 8, "details": True, "return_full_text": False}).json()
        for text, [answer] in zip(TEXTS, replies, strict=True):
            ids = [token["id"] for token in answer["details"]["tokens"]]
            models.Reference(folder).compare(text, ids, answer["generated_text"], max_new_tokens=8)


@pytest.mark.slow
def test_folders_saved_by_setfit_1_0_serve_on_both_stacks(tmp_path):
    expected = run(OLD, TRAIN, tmp_path, json.dumps(TEXTS))
    for python in (OLD, harness.BIN / "python"):
        for folder, scores in run(python, PREDICT, json.dumps(TEXTS), *expected).items():
            np.testing.assert_allclose(scores, expected[folder], atol=1e-4, err_msg=folder)


@pytest.mark.slow
def test_folders_saved_today_serve_on_the_old_stack_packaged_or_not(tmp_path):
    expected = {}
    for name, head, targets in (
        ("logistic", LogisticRegression(), "index"),
        ("binary", LogisticRegression(), "binary"),
        ("multi-label", OneVsRestClassifier(LogisticRegression()), "multi"),
        ("torch", SetFitHead(32, 3, device="cpu"), None),
    ):
        scores = models.save_setfit(tmp_path / name, head, targets).predict_proba(TEXTS).tolist()
        (home := tmp_path / f"{name}-packaged").mkdir()
        expected |= {str(tmp_path / name): scores, str(hosts.unpacked(tmp_path / name, home)): scores}
    for family, name in (("roberta", "FacebookAI/roberta-base"), ("xlm-roberta", "FacebookAI/xlm-roberta-base")):
        words = transformers.AutoTokenizer.from_pretrained(name, model_max_length=48)
        words.save_pretrained(folder := models.save_classifier(tmp_path / family, family, vocab_size=len(words)))
        scored = transformers.pipeline("text-classification", str(folder), top_k=None, truncation=True)(TEXTS)
        by_label = [{each["label"]: each["score"] for each in row} for row in scored]
        expected[str(folder)] = [[row[label] for label in models.LABELS] for row in by_label]
    models.save_setfit(forest := tmp_path / "forest", RandomForestClassifier(5))
    found = run(OLD, PREDICT, json.dumps(TEXTS), forest, *expected)
    assert "was saved by scikit-learn 1.9.1, and this is 1.2.2" in found.pop(str(forest))
    for folder, scores in found.items():
        np.testing.assert_allclose(scores, expected[folder], atol=1e-4, err_msg=folder)


ANSWER = f"""
import json, pathlib, sys
sys.path.append({str(ROOT / "tests/support")!r})
from local import Local
served = [(Local(pathlib.Path(folder), precision=asked), body) for folder, asked, body in json.loads(sys.argv[1])]
print(json.dumps([[each.info.precision, each(body)] for each, body in served]))
"""


@pytest.mark.slow
def test_the_other_tasks_answer_alike_on_both_stacks(tmp_path):
    def saved(head, **changes):
        return str(models.save_classifier(tmp_path / head, head=head, **changes))

    long, minilm = " ".join(TEXTS), str(shutil.copytree(models.downloaded(models.MINILM), tmp_path / "minilm"))
    entailer = saved("SequenceClassification", id2label={0: "entailment", 1: "other"})
    cases = [
        (saved("TokenClassification"), "float32", {"inputs": long, "aggregation_strategy": "first"}),
        (saved("QuestionAnswering", id2label={0: "a", 1: "b"}), "float32", {"question": "where", "context": long}),
        (saved("MaskedLM"), "float32", {"inputs": "my [MASK] is late"}),
        (entailer, "float32", {"inputs": long, "candidate_labels": "card, fee"}),
        (entailer, "float32", {"query": "where", "texts": TEXTS}),
        (minilm, "int16" if Device().runs_kernels else "float32", {"inputs": TEXTS}),
    ]
    old, new = (run(python, ANSWER, json.dumps(cases)) for python in (OLD, harness.BIN / "python"))
    assert [precision for precision, _ in old] == [precision for _, precision, _ in cases]
    assert_close(old, new, 1e-3)


def test_sentence_models_in_the_old_layout_and_the_new(tmp_path):
    def body(name, *arguments, **options):
        return transformer(tmp_path / name, *arguments, **options)

    ranker = {"changes": {"num_labels": 1}, "transformer_task": "sequence-classification"}
    prompts = {"prompts": {"web": "search: "}, "default_prompt_name": "web"}
    dense = {
        "old": [body("old"), Pooling(32)],
        "new": [body("new"), Pooling(32, ("cls", "max")), Dense(64, 8), Normalize()],
        "t5": [body("t5", "t5"), Pooling(32)],
        "static": [static()],
    }
    for name, modules in dense.items():
        save(tmp_path / name, modules)
    to_old_layout(tmp_path / "old")
    masked = body("splade", head="MaskedLM", transformer_task="fill-mask")
    splade = save(tmp_path / "splade", [masked, SpladePooling()], "SparseEncoder", max_active_dims=20)
    scorer = body("ranker", head="SequenceClassification", **ranker)
    reranker, pairs = save(tmp_path / "ranker", [scorer], "CrossEncoder", **prompts), [["why", each] for each in TEXTS]

    cases = [(str(tmp_path / name), "float32", {"inputs": TEXTS}) for name in (*dense, "splade")]
    cases.append((str(tmp_path / "ranker"), "float32", {"text_pairs": pairs}))
    *vectors, sparse, ranked = (reply for _, reply in run(OLD, ANSWER, json.dumps(cases)))
    for name, found in zip(dense, vectors, strict=True):
        close(found, load(tmp_path / name).encode(TEXTS))
    close(from_sparse(sparse), splade.encode(TEXTS).to_dense())
    close(ranked["scores"], reranker.predict(pairs))


WITH_CNN = """
import json, sys
from sentence_transformers import SentenceTransformer, models
modules = [models.Transformer(sys.argv[1], max_seq_length=20), models.CNN(384, 4), models.Pooling(12)]
(model := SentenceTransformer(modules=modules)).save(sys.argv[2], create_model_card=False)
print(json.dumps([model.encode(text).tolist() for text in json.loads(sys.argv[3])]))
"""


def test_the_old_library_runs_what_it_saved_and_a_newer_folder_is_refused(tmp_path):
    expected = run(OLD, WITH_CNN, models.downloaded(models.MINILM), tmp_path / "old", json.dumps(TEXTS))
    [(_, found)] = run(OLD, ANSWER, json.dumps([(str(tmp_path / "old"), "float32", {"inputs": TEXTS})]))
    close(found, expected)
    save(tmp_path / "new", [transformer(tmp_path / "new"), CNN(32, 4), Pooling(12)])
    [refusal] = run(OLD, PREDICT, "[]", tmp_path / "new").values()
    assert "lists the module CNN" in refusal
    assert "pip install" in refusal
