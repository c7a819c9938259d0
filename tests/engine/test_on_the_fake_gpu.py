"""float16's limits and a generator's attention on the fake GPU, and the faults that the fake itself has to catch."""

import dataclasses
import re

import joblib
import numpy as np
import pytest
import torch
import transformers

import generators
import small_models
from generators import Generator, job
from local import Classifier, Local
from safeserve.core.errors import Kind
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.engine import device, widening
from safeserve.engine.native.on_torch import attention
from safeserve.engine.stock import quantize
from safeserve.engine.stock.shards import Shards
from safeserve.ipc.messages import Plan
from small_models import TEXTS

pytestmark = pytest.mark.usefixtures("gpu")
FEW = {"max_batch_total_tokens": 200, "max_total_tokens": 64}


def natively(kind, folder, **settings):
    report = kind(folder, device="cuda", **settings).startup_report
    return kind(folder, Plan("native", report), device="cuda", **settings)


def ids_of(outcome):
    return [[token.id for token in completion.tokens] for completion in outcome.predictions]


def test_float16_keeps_a_far_tokens_rotation(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, max_position_embeddings=8192, **sizes)
    model, ids = transformers.AutoModel.from_config(config).requires_grad_(False), torch.arange(40)[None]
    positions = ids * 200
    expected = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).last_hidden_state
    quantize.convert(model, "float16", device.Device(), print)
    found = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).last_hidden_state
    assert found.dtype == torch.float16
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_float16_leaves_t5s_last_layers_as_transformers_does(tmp_path):
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=50, d_model=16, d_ff=16, num_layers=1))
    model.save_pretrained(tmp_path)
    loaded = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    quantize.convert(model, "float16", device.Device(), print)
    ours, theirs = ({name: each.dtype for name, each in one.state_dict().items()} for one in (model, loaded))
    assert (ours, torch.float32 in ours.values()) == (theirs, True)


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    small_models.save_setfit(folder := tmp_path_factory.mktemp("overflowing"))
    small_models.overflow_at(folder, "w7")
    return folder


@pytest.mark.parametrize("mode", ["eager", "native"])
def test_a_text_that_overflows_gets_float32s_answer_and_holds_up_no_other(overflowing, mode):
    texts, settings = [TEXTS[1], f"{TEXTS[2]} w7", TEXTS[3]], {"precision": "auto", "batch_tokens": 64}
    engine = (
        natively(Classifier, overflowing, **settings)
        if mode == "native"
        else Classifier(overflowing, device="cuda", **settings)
    )
    assert engine.info.precision == "float16"
    split = ClassifyOptions(split="paragraph", merge="max")
    done = engine.run([Job([texts[1]], [split]), Job(texts[:1], [ClassifyOptions()])])
    assert list(done) == [1, 0]
    assert done[0].predictions[0].spans == [(0, len(texts[1]))]
    np.testing.assert_allclose(engine.scores(texts), Classifier(overflowing, device="cpu").scores(texts), atol=1e-4)


def test_the_copy_goes_to_the_cpu_if_it_must_and_without_memory_only_that_request_fails(overflowing, monkeypatch):
    engine = Classifier(overflowing, device="cuda", precision="auto", batch_tokens=64)
    monkeypatch.setattr(device.torch.cuda, "mem_get_info", lambda _: (0, 0))
    assert widening.report_for_copy(engine.model, engine.startup_report).device == "cpu"
    with monkeypatch.context() as patch:
        patch.setattr(widening.machine, "free_memory", lambda: 0)
        refusal = engine(["w7"])
    assert (refusal.kind, "Set precision to bfloat16" in refusal.message) == (Kind.MODEL_FAILED, True)
    assert np.isfinite(engine.scores(["w7", "w8"])).all()


@pytest.mark.parametrize("mode", ["eager", "native"])
def test_a_generation_that_overflows_goes_on_in_float32_after_its_last_token(tmp_path, mode):
    small_models.save_generator(tmp_path, "llama")
    asked = [
        job("w1 w2 w3", max_new_tokens=6),
        job("w4", max_new_tokens=4),
        job("w1 w2 w3", num_beams=2, max_new_tokens=6),
    ]
    [written] = ids_of(Generator(tmp_path, device="cpu", **FEW).run(asked)[0])
    small_models.overflow_at(tmp_path, small_models.WORDS[written[2]])
    expected = Generator(tmp_path, device="cpu", **FEW).run(asked)
    settings = {"precision": "float16", **FEW}
    engine = (
        natively(Generator, tmp_path, **settings)
        if mode == "native"
        else Generator(tmp_path, device="cuda", **settings)
    )
    engine.scheduler.add({9: asked[0]})
    streamed = []
    while not engine.scheduler.idle:
        streamed += [token.id for token in engine.scheduler.step().tokens.get(9, [])]
    assert (engine.info.precision, [streamed]) == ("float16", ids_of(expected[0]))
    assert {place: ids_of(each) for place, each in engine.run(asked).items()} == {
        place: ids_of(each) for place, each in expected.items()
    }


def test_on_a_t4_a_large_generator_that_overflows_at_the_start_runs_in_bfloat16(tmp_path, monkeypatch):
    model, _ = small_models.save_generator(tmp_path, "llama", dtype=torch.bfloat16)
    model.model.embed_tokens.weight.data *= 1e6
    model.bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(device.torch.cuda, "mem_get_info", lambda _: (4e6, 16e9))
    engine = Generator(tmp_path, device="cuda", precision="auto", **FEW)
    assert (engine.info.precision, engine.info.warnings) == (
        "bfloat16",
        ["The model overflows float16, so it runs in bfloat16."],
    )
    assert len(engine("w1 w2", max_new_tokens=3).tokens) == 3


def test_each_worker_has_its_own_gpus_for_its_shards():
    def gpus(worker, present):
        return [Shards(2, rank, [], "").gpu(worker, present) for rank in (0, 1)]

    assert [gpus(worker, 4) for worker in (0, 1, 2)] == [[0, 1], [2, 3], [0, 1]]
    assert gpus(1, 3) == gpus(1, 0) == [0, 1]


@pytest.mark.parametrize(("kind", "gpu_index"), [("cpu", 0), ("cuda", 3)])
def test_transformers_puts_a_shard_on_our_device(kind, gpu_index, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, "FileStore", lambda *_: None)
    monkeypatch.setattr("os.environ", environ := {})
    Shards(2, 1, [], "").connect(kind, gpu_index)
    assert (torch._C._get_accelerator().type, environ["LOCAL_RANK"]) == (kind, str(gpu_index))


@pytest.fixture
def calls(monkeypatch):
    """Of flash attention, on an A10G."""
    monkeypatch.setenv("FAKE_SM", "86")
    seen, real = [], attention.flash

    def flash(asking, keys, query, key, value, causal):
        seen.append((asking.longest, query.shape[1], key.shape[1], causal))
        return real(asking, keys, query, key, value, causal)

    monkeypatch.setattr(attention, "flash", flash)
    return seen


def test_flash_gets_unfolded_heads_to_decode_and_all_prompts_in_one_causal_call(tmp_path, calls):
    small_models.save_generator(tmp_path, "llama")
    engine = natively(Generator, tmp_path, precision="float16", **FEW)
    assert engine.info.attention == "flash"
    assert {call for call in calls if not call[3]} == {(1, 4, 2, False)}
    calls.clear()
    engine.run([job("w1 w2 w3", "w4 w5", max_new_tokens=1)])
    assert calls == [(3, 4, 2, True)] * 2  # one for each layer


@pytest.mark.parametrize("family", generators.NATIVE)
def test_each_generator_runs_under_graphs_and_gives_generates_text(tmp_path, family):
    folder = generators.save_native(tmp_path / "m", family)
    engine = natively(Generator, folder, max_batch_prefill_tokens=8, **FEW)
    assert (engine.info.attention, engine.gpu.graphs) == ("efficient", 7)
    prompts = [*generators.PROMPTS[:3], " ".join(["where is my card"] * 8)]
    for place, outcome in engine.run([job(each, max_new_tokens=5) for each in prompts]).items():
        engine.assert_like_generate(prompts[place], outcome.predictions[0], max_new_tokens=5)


def test_a_step_of_more_than_32768_slots_has_a_graph(tmp_path):
    small_models.save_generator(tmp_path, "llama", 32, 640, num_hidden_layers=1)
    runner = natively(Generator, tmp_path, **FEW).scheduler._runner
    runner.task.budgets = dataclasses.replace(runner.task.budgets, max_batch_total_tokens=40_000)
    assert runner.padded_span(64 * 600) == 65_536 == runner.spans()[-1]


def test_the_status_says_why_a_generator_has_no_graphs(tmp_path, monkeypatch):
    def efficient(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(attention, "efficient", efficient)
    small_models.save_generator(tmp_path, "llama")
    engine = natively(Generator, tmp_path, **FEW)
    assert (engine.info.attention, engine.gpu.graphs) == ("masked", 0)
    assert "no CUDA graphs: efficient attention failed (RuntimeError: no such kernel)" in engine.info.warnings[0]


def test_int8_keeps_its_tensors_on_the_device(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_SM", "86")
    expected = small_models.save_setfit(tmp_path)
    engine = Classifier(tmp_path, device="cuda", precision="int8", batch_tokens=64)
    assert engine.info.precision == "int8"
    np.testing.assert_allclose(engine.scores(TEXTS[:5]), expected[:5], atol=0.03)


@pytest.mark.parametrize("family", ["bert", "mpnet", "qwen3"])
def test_the_gpus_cases_would_notice_zeroed_queries_or_texts_that_see_each_other(tmp_path, family):
    expected, head = small_models.save_setfit(tmp_path, family), joblib.load(tmp_path / "model_head.pkl")
    model, tokenizer = (kind.from_pretrained(tmp_path) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
    states = model(**tokenizer(f"{TEXTS[5]} {TEXTS[6]}", return_tensors="pt")).last_hidden_state
    beside_another = states[:, -len(TEXTS[6].split()) :].mean(1).detach().numpy()
    assert np.abs(head.predict_proba(beside_another) - expected[6]).max() > 0.01
    for name, weight in model.named_parameters():
        weight.data *= not re.search(r"\.(query|q|q_proj)\.", name)
    assert np.abs(head.predict_proba(small_models.embed(model, tokenizer, TEXTS)) - expected).max() > 0.03


def test_the_fake_catches_a_tensor_that_was_not_uploaded(tiny, monkeypatch):
    monkeypatch.setattr(device.Cuda, "upload", device.Device.upload)
    with pytest.raises(RuntimeError, match="same device"):
        Local(tiny, device="cuda")


def test_the_fake_catches_a_download_that_is_read_too_soon(gpu, monkeypatch):
    assert gpu.download(gpu.upload(np.ones(2)))().tolist() == [1, 1]
    monkeypatch.setattr(device.Cuda, "_synchronize", lambda _: None)
    assert np.isnan(gpu.download(gpu.upload(np.ones(2)))()).all()


def test_the_fake_catches_an_output_that_is_read_after_another_graphs_replay(gpu):
    one, two = gpu.upload(np.ones(1)), gpu.upload(np.ones(2))
    first, second = gpu.capture(torch.neg, one), gpu.capture(torch.neg, two)
    copied, kept = gpu.download(output := first(one)), output
    second(two)
    assert (copied().tolist(), bool(kept.isnan())) == ([-1], True)
