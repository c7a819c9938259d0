"""Models with random weights and a tokenizer of their own, so that nothing is downloaded."""

import json
import random

import joblib
import numpy as np
import tokenizers
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from safeserve.engine import probing

_SIZE = 10_100  # The fake GPU knows the table of words by its size.
_KNOWN = ["[CLS]", "[PAD]", "[UNK]", *sorted(set(probing.text(5000, 0).split()))]  # with all of the probe's words
_WORDS = _KNOWN + [f"w{each}" for each in range(_SIZE - len(_KNOWN))]
_OWN_KEYS = {
    **{family: {"num_key_value_heads": 1} for family in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3},
}


def texts(count, longest):
    return [" ".join(random.Random(seed).sample(_WORDS[3:], 1 + seed * 7 % longest)) for seed in range(count)]


TEXTS = texts(64, 40)


def _save(model, folder, positions):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="[PAD]",
        model_max_length=positions,
        model_input_names=["input_ids", "attention_mask"],
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model.eval(), tokenizer


def embed(model, tokenizer, texts):
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    with torch.no_grad():
        mask = inputs.attention_mask[..., None]
        return ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).float().cpu().numpy()


def save_setfit(folder, family="bert", width=64, layers=2, positions=64):
    """Returns the stock model's probabilities for TEXTS."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=_SIZE,
        pad_token_id=1,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        max_position_embeddings=positions + 2,
        **{"hidden_dim" if family == "distilbert" else "intermediate_size": 4 * width},
        **_OWN_KEYS.get(family, {}),
    )
    model = transformers.AutoModel.from_config(config)
    if family == "mpnet":  # It starts too small for a mistake in it to show.
        torch.nn.init.normal_(model.encoder.relative_attention_bias.weight)
    vectors = embed(*_save(model, folder, positions), TEXTS)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kinds[path]}"}
        for place, path in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    joblib.dump(head := LogisticRegression(C=0.1).fit(vectors, np.arange(len(TEXTS)) % 3), folder / "model_head.pkl")
    return head.predict_proba(vectors)


def save_generator(folder, family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    sizes |= {"intermediate_size": 64, "num_key_value_heads": 2} if family == "llama" else {}
    ids = {"vocab_size": _SIZE, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes, **ids)
    return _save(transformers.AutoModelForCausalLM.from_config(config), folder, 64)
