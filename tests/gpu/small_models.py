"""Models with random weights and a tokenizer of their own, so that nothing is downloaded."""

import json
import random

import joblib
import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from safeserve.engine import probing
from safeserve.engine.stock import quantize

_SIZE = 10_100  # The fake GPU knows the table of words by its size.
_KNOWN = ["[CLS]", "[PAD]", "[UNK]", *sorted(set(probing.text(5000, 0).split()))]  # with all of the probe's words
WORDS = _KNOWN + [f"w{each}" for each in range(_SIZE - len(_KNOWN))]
_OWN_KEYS = {
    **{family: {"num_key_value_heads": 1} for family in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3},
}


def texts(count, longest):
    return [" ".join(random.Random(seed).sample(WORDS[3:], 1 + seed * 7 % longest)) for seed in range(count)]


TEXTS = texts(64, 40)
LONG_TEXTS = texts(44, 300)[20::4]  # of 141 to 281 words


def _save(model, folder, positions):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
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


def save_setfit(folder, family="bert", width=64, layers=2, positions=64, head_size=32, asked=TEXTS):
    """Returns the stock model's probabilities for the texts that will be asked."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=_SIZE,
        pad_token_id=1,
        initializer_range=1.6 / width**0.5,  # With the usual 0.02, attention would hardly matter.
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // head_size,
        max_position_embeddings=positions + 2,
        **{"hidden_dim" if family == "distilbert" else "intermediate_size": 4 * width},
        **_OWN_KEYS.get(family, {}),
    )
    model = transformers.AutoModel.from_config(config)
    if family == "mpnet":  # It starts too small for a mistake in it to show.
        torch.nn.init.normal_(model.encoder.relative_attention_bias.weight)
    model, tokenizer = _save(model, folder, positions)
    vectors = embed(model, tokenizer, TEXTS)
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
    return head.predict_proba(embed(model, tokenizer, asked))


def save_generator(folder, family, width=64, positions=64, dtype=torch.float32, **sizes):
    """The model that is returned has the saved weights, in float32."""
    torch.manual_seed(0)
    own = {"intermediate_size": 64, "num_key_value_heads": 2} if family == "llama" else {}
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4, **own, **sizes}
    ids = {"vocab_size": _SIZE, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=1.6 / width**0.5, max_position_embeddings=positions, **sizes, **ids
    )
    model, tokenizer = _save(transformers.AutoModelForCausalLM.from_config(config), folder, positions)
    if dtype != torch.float32:
        quantize.to_floats(model, str(dtype).removeprefix("torch."))
        model.save_pretrained(folder)
    return model.float(), tokenizer


def overflow_at(folder, word):
    """Takes one word's embedding past float16's range. The norm after it hides that from float32."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    [table] = [
        each for name, each in weights.items() if name.endswith(("word_embeddings.weight", "embed_tokens.weight"))
    ]
    table[WORDS.index(word)] *= 1e6
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
