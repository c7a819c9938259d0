"""Adapters, unmerged dumps and bitsandbytes saves give what PEFT and bitsandbytes give."""

import shutil
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import hosts
import models
from local import Local
from references import assert_close
from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import FatalError

TEXTS = models.texts(5)
RAW = {"inputs": TEXTS, "return_all_scores": True, "function_to_apply": "none"}


def trained(model, **options):
    """With every trainable weight moved, as training would."""
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | options))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return wrapped.eval()


def classifier(base, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=4)
    return trained(model, **{"task_type": "SEQ_CLS"} | options)


def assert_same_logits(folder, model):
    with torch.no_grad():
        expected = model(**models.tokenizer()(TEXTS, padding=True, return_tensors="pt")).logits
    assert_close([[each["score"] for each in row] for row in Local(folder)(RAW)], expected.float(), 2e-4)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has no head."""
    return models.save_classifier(tmp_path_factory.mktemp("base") / "base", head=None, id2label={0: "LABEL_0"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"query": 2}, "alpha_pattern": {"value": 3}, "bias": "all"},
        {
            "target_modules": ["word_embeddings", "dense"],
            "exclude_modules": ["pooler.dense"],
            "modules_to_save": ["pooler"],
        },
    ],
    ids=lambda options: next(iter(options), "lora"),
)
def test_an_adapter_is_merged_into_its_base(base, tmp_path, options):
    (model := classifier(base, **options)).save_pretrained(tmp_path / "m")
    assert_same_logits(tmp_path / "m", model)


@pytest.mark.parametrize("dora", [False, True])
def test_an_unmerged_dump_is_merged_if_its_config_is_there(base, tmp_path, dora):
    model, folder = classifier(base, use_dora=dora), tmp_path / "m"
    model.config.architectures = ["BertForSequenceClassification"]
    for part in (model.config, models.tokenizer()):
        part.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    with pytest.raises(FatalError, match=r"unmerged LoRA adapter.*merge_and_unload"):
        inspect(folder)
    model.peft_config["default"].save_pretrained(folder)
    assert_same_logits(folder, model)


def test_an_adapter_whose_targets_match_the_head_that_it_trains_whole(tmp_path):
    base = models.save_classifier(tmp_path / "base", "roberta", head=None, max_position_embeddings=66)
    (model := classifier(base, target_modules="all-linear")).save_pretrained(tmp_path / "m")
    assert_same_logits(tmp_path / "m", model)


def test_an_adapter_beside_full_weights_is_not_guessed_at(base, tmp_path):
    (model := classifier(base)).save_pretrained(folder := shutil.copytree(base, tmp_path / "m"))
    with pytest.raises(FatalError, match="may or may not have it merged"):
        inspect(folder)
    models.edit_json(folder / "adapter_config.json", base_model_name_or_path=".")
    assert_same_logits(folder, model)


@pytest.mark.slow
def test_an_archive_holds_the_merged_model_and_needs_neither_base_nor_peft(base, tmp_path, monkeypatch):
    (model := classifier(shutil.copytree(base, tmp_path / "base"))).save_pretrained(tmp_path / "m")
    unpacked = hosts.unpacked(tmp_path / "m", tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(FatalError, match="the extra `adapters`"):
        Local(tmp_path / "m")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(FatalError, match=f"only an adapter, and its base model, {tmp_path}/base, is neither"):
        inspect(tmp_path / "m")
    assert not list(unpacked.glob("adapter_*"))
    assert_same_logits(unpacked, model)


def test_an_adapter_that_would_leave_weights_random_or_does_not_fit_is_refused(base, tmp_path):
    classifier(base).save_pretrained(folder := tmp_path / "m")
    weights = {name: each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()}
    for dropped, cause in (
        ("classifier", "has no head"),
        ("classifier.bias", "would be random"),
        ("1.attention", "not fit"),
    ):
        save_file(
            {name: each for name, each in weights.items() if dropped not in name}, folder / "adapter_model.safetensors"
        )
        with pytest.raises(FatalError, match=cause):
            Local(folder)
    save_file(weights, folder / "adapter_model.safetensors")
    wider = models.save_classifier(tmp_path / "wider", head=None, hidden_size=64)
    models.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(wider))
    with pytest.raises(FatalError, match="does not fit"):
        Local(folder)
    models.edit_json(folder / "adapter_config.json", peft_type="PROMPT_TUNING")
    with pytest.raises(FatalError, match="only LoRA and DoRA"):
        inspect(folder)


def assert_same_text(folder, model, tokenizer):
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0])
    assert Local(folder)({"inputs": "Once upon a time", "max_new_tokens": 8}) == [{"generated_text": expected}]
    with model.disable_adapter():
        assert tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0]) != expected


def test_a_generators_adapter_deep_in_a_checkpoint_finds_its_base_on_the_hub(tmp_path):
    models.downloaded(models.DISTILGPT2)
    model = trained(transformers.AutoModelForCausalLM.from_pretrained(models.DISTILGPT2), task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "run/checkpoint-1000/adapter_model", safe_serialization=False)
    assert_same_text(tmp_path / "run", model, transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2))


def test_an_adapter_on_one_of_two_tied_layers_with_added_tokens(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.save_generator(tmp_path / "base", "gpt2"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["upon a"])
    model.resize_token_embeddings(len(tokenizer))
    model = trained(model, task_type="CAUSAL_LM", target_modules=["wte", "c_fc"])
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "m")
    assert_same_text(tmp_path / "m", model, tokenizer)
    assert_same_text(hosts.unpacked(tmp_path / "m", tmp_path), model, tokenizer)


def test_an_adapter_that_sentence_transformers_saved(base, tmp_path):
    model = SentenceTransformer(str(base), device="cpu")
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4, init_lora_weights=False))
    model.save(str(tmp_path / "m"), create_model_card=False)
    assert_close(Local(tmp_path / "m")({"inputs": TEXTS}), model.encode(TEXTS))


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True},
    ],
    ids=["nf4-double", "fp4", "8bit"],
)
def test_a_bitsandbytes_save_is_expanded(tmp_path, options):
    import bitsandbytes

    # With AVX-512, bitsandbytes itself expands a row wrongly if it is shorter than a block of 64.
    tiny = models.save_classifier(tmp_path / "plain", hidden_size=64)
    auto, folder = transformers.AutoModelForSequenceClassification, tmp_path / "m"
    config = transformers.BitsAndBytesConfig(**options)
    small, plain = auto.from_pretrained(tiny, quantization_config=config, device_map="cpu"), auto.from_pretrained(tiny)
    for part in (small, models.tokenizer()):
        part.save_pretrained(folder)
    for name, weight in small.named_parameters():
        if weight.dtype == torch.uint8:
            plain.get_parameter(name).data = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        elif weight.dtype == torch.int8:
            plain.get_parameter(name).data = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert_same_logits(folder, plain)
    if "load_in_4bit" in options:
        kept = {
            name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if "_state" not in name
        }
        save_file(kept, folder / "model.safetensors")
        with pytest.raises(FatalError, match=r"bitsandbytes, and lacks some of the scales.*merge_and_unload"):
            inspect(folder)
