"""CUDA graphs and the native encoder on torch, in this process, on the fake GPU's recorder."""

import types

import numpy as np
import pytest
import torch

import models
import natives
from local import Local
from references import assert_close
from safeserve.engine import device, probing
from safeserve.engine.modes import CudaGraphs, Eager
from safeserve.ipc.messages import Plan

TEXTS = models.texts(20, longest=90)


BODIES = {
    "SequenceClassification": {"inputs": [*TEXTS, {"text": "my card", "text_pair": "is late"}]},
    "TokenClassification": {"inputs": TEXTS[:5]},
    "MaskedLM": {"inputs": ["It's my <mask>, isn't it?", "A <mask>."]},
    "": {"inputs": TEXTS},
}
BODIES["QuestionAnswering"] = {"question": "where", "context": " ".join(TEXTS[:9])}


@pytest.mark.parametrize(
    ("row", "head"),
    [pytest.param(row, head, marks=[pytest.mark.slow] * (head != natives.HEADS[0])) for row, head in natives.CASES],
)
def test_the_native_encoder_on_torch_answers_as_the_stock_model_does(gpu, tmp_path, row, head):
    folder = natives.save(tmp_path / "model", row, head, max_position_embeddings=66)
    stock = Local(folder, device="cuda", batch_tokens=128)
    native = Local(folder, Plan("native", stock.startup_report), device="cuda", batch_tokens=128)
    body = BODIES[head]
    if head == "MaskedLM":
        mask = stock.scheduler._runner.encoder.tokenizer.stock.mask_token
        body = {"inputs": [text.replace("<mask>", mask) for text in body["inputs"]]}
    assert_close(native(body), stock(body))


@pytest.mark.parametrize(("row", "pooling"), [("modernbert", "mean"), ("qwen3", "lasttoken"), ("nomic_bert", "cls")])
def test_on_torch_a_text_that_is_longer_than_any_graph_gets_a_pass_of_its_own(gpu, tmp_path, row, pooling):
    folder = natives.with_pooling(natives.save(tmp_path / "model", row, "", max_position_embeddings=1202), pooling)
    stock, body = (
        Local(folder, device="cuda", batch_tokens=128),
        {"inputs": ["why", " ".join(models.texts(99)), "a fee"]},
    )
    assert_close(
        Local(folder, Plan("native", stock.startup_report), device="cuda", batch_tokens=128)(body), stock(body)
    )


def test_a_graph_of_code_that_was_not_compiled_is_refused(gpu):
    skipped = Eager(torch.neg)
    skipped.compiled = True
    with pytest.raises(probing.Rejected, match="no compiled code ran for a CUDA graph"):
        CudaGraphs(skipped, gpu)(torch.ones(2))


def test_only_a_replay_counts_as_a_run(gpu):
    graphs = CudaGraphs(Eager(torch.neg), gpu)
    graphs(torch.ones(2))
    graphs.seal()
    assert graphs.run_compiled("two", lambda: graphs(torch.zeros(2) + 5)).tolist() == [-5, -5]
    with pytest.raises(probing.Rejected):
        graphs.run_compiled("three", lambda: graphs(torch.ones(3)))


def test_all_captures_share_one_stream_and_cudnn_attention_is_off(gpu, monkeypatch):
    made = []
    monkeypatch.setattr(device.torch.cuda, "Stream", lambda: made.append(None) or device.torch.stream)
    torch.backends.cuda.enable_cudnn_sdp(True)
    fresh = device.Cuda(0)
    for size in (1, 2, 3):
        fresh.capture(torch.neg, fresh.upload(np.ones(size)))
    assert (len(made), torch.backends.cuda.cudnn_sdp_enabled()) == (1, False)


def test_room_for_a_second_engine_counts_its_activations_and_not_three_copies(gpu, monkeypatch):
    monkeypatch.setattr(device.machine, "free_memory", lambda: 64e9)
    assert gpu.has_room_for(weights=5.5e9, working=1e9)  # of 16 GB
    assert not gpu.has_room_for(weights=1e9, working=8e9)


@pytest.mark.parametrize(("cuda", "works"), [("11.8", False), ("12.4", True)])
def test_int8_on_a_t4_needs_cuda_12_3(gpu, monkeypatch, cuda, works):
    monkeypatch.setattr(device.torch, "version", types.SimpleNamespace(cuda=cuda), raising=False)
    if works:
        assert gpu.check_int8() is None
    else:
        with pytest.raises(NotImplementedError, match=r"CUDA 12\.3"):
            gpu.check_int8()
