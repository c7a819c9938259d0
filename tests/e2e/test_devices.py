"""The CUDA modes and faults, on a real GPU (`pytest -m gpu -s`) and on the fake one.

They need no network and no host, and only torch, transformers, scikit-learn and psutil.
"""

import contextlib
import importlib.util
import json
import random
import statistics
import time

import joblib
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from paths import FAULTS
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions, SamplingParams
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor

REAL = pytest.param("real", marks=pytest.mark.gpu)
WORDS = 10_100
TEXTS = [
    " ".join(f"w{each}" for each in random.Random(seed).sample(range(WORDS - 2), 1 + seed % 40)) for seed in range(64)
]


@pytest.fixture(params=["fake", REAL])
def device(request, monkeypatch):
    if request.param == "real" and not (request.config.option.markexpr == "gpu" and torch.cuda.is_available()):
        pytest.skip("this needs a GPU, and `pytest -m gpu`")
    monkeypatch.setenv("PYTHONPATH", str(FAULTS))
    monkeypatch.setenv("ANY_SPEED", "1")
    return request.param


def save(model, folder):
    vocabulary = {"[PAD]": 0, "[UNK]": 1} | {f"w{each}": each + 2 for each in range(WORDS - 2)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "model_max_length": 64, "model_input_names": ["input_ids", "attention_mask"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model.eval(), tokenizer


def embed(model, tokenizer, texts):
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    with torch.no_grad():
        mask = inputs.attention_mask[..., None]
        return ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu().numpy()


def save_setfit(folder, width=32, layers=2):
    """Returns the stock model's probabilities for TEXTS."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 32}
    config = transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=layers, max_position_embeddings=64, **sizes)
    vectors = embed(*save(transformers.BertModel(config), folder), TEXTS)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kinds[path]}"}
        for place, path in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": width, "pooling_mode_mean_tokens": True})
    )
    joblib.dump(head := LogisticRegression(C=0.1).fit(vectors, np.arange(len(TEXTS)) % 3), folder / "model_head.pkl")
    return head.predict_proba(vectors)


@contextlib.contextmanager
def serving(folder, device, monkeypatch, modes, faults=False, **chosen):
    if device == "fake" or faults:
        monkeypatch.setenv("FAULTS_DIR", str(folder))
    chosen = {"precision": "float32", "threads": 1, "cache_dir": str(folder / "cache"), "batch_tokens": 128} | chosen
    supervisor = Supervisor(ModelSpec(folder, Settings(compile=(*modes, "eager"), device="cuda", **chosen)))
    try:
        supervisor.wait_until_ready()
        deadline = time.monotonic() + 400
        while not (status := supervisor.status())["settled"]:
            assert time.monotonic() < deadline, status
            time.sleep(0.1)
        yield supervisor
    finally:
        supervisor.close()


def answers(supervisor, jobs):
    numbers, outcomes = supervisor.submit(jobs), {}
    while waiting := {number: None for number in numbers if number not in outcomes}:
        outcomes |= supervisor.collect(waiting)
    return [prediction for number in numbers for prediction in outcomes[number].predictions]


def probabilities(supervisor, texts=TEXTS):
    jobs = [Job([text], [ClassifyOptions(top_k=None, ranked=False)]) for text in texts]
    return [[score for _, score in each.scores] for each in answers(supervisor, jobs)]


def modes_of(test):
    real = [pytest.param("real", mode, marks=pytest.mark.gpu) for mode in ("reduce-overhead", "default", "cuda-graphs")]
    return pytest.mark.parametrize(("device", "mode"), [("fake", "cuda-graphs"), *real], indirect=["device"])(test)


@modes_of
def test_each_mode_classifies_as_the_stock_model_does(device, mode, tmp_path, monkeypatch):
    expected = save_setfit(tmp_path)
    with serving(tmp_path, device, monkeypatch, [mode]) as supervisor:
        assert supervisor.status()["mode"] == mode, supervisor.status()["attempts"]
        np.testing.assert_allclose(probabilities(supervisor), expected, atol=0.002)


@modes_of
def test_each_mode_generates_as_the_stock_model_does(device, mode, tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, max_position_embeddings=64, initializer_range=0.2, **sizes
    )
    model, tokenizer = save(transformers.LlamaForCausalLM(config), tmp_path)
    with serving(tmp_path, device, monkeypatch, [mode], max_batch_total_tokens=500) as supervisor:
        assert supervisor.status()["mode"] == mode, supervisor.status()["attempts"]
        jobs = [
            Job([text], SamplingParams({"max_new_tokens": 3 + place}).copies()) for place, text in enumerate(TEXTS[:11])
        ]
        for place, completion in enumerate(answers(supervisor, jobs)):
            inputs = tokenizer(TEXTS[place], return_tensors="pt")
            expected = model.generate(**inputs, max_new_tokens=3 + place)[0, inputs.input_ids.shape[1] :]
            assert [token.id for token in completion.tokens] == expected.tolist()


def test_a_kernel_that_does_not_load_leaves_right_answers_and_its_cause(device, tmp_path, monkeypatch):
    expected = save_setfit(tmp_path)
    with serving(tmp_path, device, monkeypatch, ["backends:invalid_image"]) as supervisor:
        status = supervisor.status()
        assert (status["mode"], "kernel image" in status["attempts"][0]["cause"]) == ("eager", True), status
        np.testing.assert_allclose(probabilities(supervisor), expected, atol=0.002)


def test_out_of_memory_and_a_device_side_assert_lose_no_request(device, tmp_path, monkeypatch):
    expected = save_setfit(tmp_path)
    with serving(tmp_path, device, monkeypatch, [], faults=True) as supervisor:
        for fault, restarts in (("oom-once", 0), ("sticky", 1)):
            (tmp_path / fault).touch()
            np.testing.assert_allclose(probabilities(supervisor), expected, atol=0.002)
            assert ((tmp_path / fault).exists(), supervisor.status()["restarts"]) == (False, restarts)


@pytest.mark.slow
def test_int8_serves_and_one_that_kills_the_engine_is_left_out(device, tmp_path, monkeypatch):
    expected = save_setfit(tmp_path)
    for outcome, precisions in (("passed", ["int8"]), ("failed", ["float32", "bfloat16", "float16"])):
        with serving(tmp_path, device, monkeypatch, [], faults=True, precision="int8") as supervisor:
            status = supervisor.status()
            assert (status["precisions"][0]["outcome"], status["precision"] in precisions) == (outcome, True), status
            np.testing.assert_allclose(probabilities(supervisor), expected, atol=0.02)
        (tmp_path / "no-int8").touch()
    assert "SIGABRT" in status["warnings"][0]


def test_the_benchmark_against_sentence_transformers(device, tmp_path, monkeypatch):
    """Prints the ratios, and asserts only that both sides agree."""
    real = device == "real"
    monkeypatch.delenv("ANY_SPEED")
    save_setfit(tmp_path, *((384, 6) if real else ()))  # MiniLM's size
    head, place = joblib.load(tmp_path / "model_head.pkl"), "cuda" if real else "cpu"
    if importlib.util.find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        name, encode = "sentence-transformers", SentenceTransformer(str(tmp_path), device=place).encode
    else:
        name, body = "transformers with mean pooling", transformers.AutoModel.from_pretrained(tmp_path).to(place)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)

        def encode(texts):
            return embed(body, tokenizer, texts)

    chosen = {"batch_tokens": 0, "precision": "auto"} if real else {}
    with serving(tmp_path, device, monkeypatch, ["cuda-graphs"] * real, **chosen) as supervisor:
        for texts in (TEXTS[12:13], TEXTS[:32]):
            ratios = []
            for _ in range(30 if real else 2):
                started = time.perf_counter()
                theirs = head.predict_proba(encode(texts))
                between = time.perf_counter()
                ours = probabilities(supervisor, texts)
                ratios.append((between - started) / (time.perf_counter() - between))
            np.testing.assert_allclose(ours, theirs, atol=0.02)
            status = supervisor.status()
            print(
                f"{len(texts)} texts, {status['mode']}, {status['precision']}: {statistics.median(ratios):.2f} times "
                f"{name}"
            )
