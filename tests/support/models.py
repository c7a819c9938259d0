"""Small models of real architectures, saved by the real libraries."""

import functools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from safeserve.checkpoint import hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILGPT2, SMOLLM, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
MODERNBERT, DEBERTA = "answerdotai/ModernBERT-base", "cross-encoder/nli-deberta-v3-small"
LABELS = ["refund", "card", "other"]
_WORDS = "card refund late policy where my why bank report lost fee transfer please good terrible today ? café 日本"


@functools.cache
def downloaded(name):
    return hub.download(name)


def texts(count, seed=0, longest=30):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS.split(), k=rng.randint(1, longest))) for _ in range(count)]


def tokenizer(limit=64):
    return transformers.AutoTokenizer.from_pretrained(downloaded(MINILM), model_max_length=limit)


def save_tokenizer(folder, name, **options):
    for file, content in _saved_tokenizer(name, json.dumps(options)).items():
        (folder / file).write_bytes(content)


@functools.cache
def _saved_tokenizer(name, options):
    """Loading and saving one takes far longer than making a tiny model."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoTokenizer.from_pretrained(name, **json.loads(options)).save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def config(family="bert", **changes):
    sizes = {"vocab_size": 30522, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 64, "initializer_range": 0.2}  # large weights, so that texts differ
    sizes |= {"distilbert": {"hidden_dim": 64}, "gpt2": {}}.get(family, {"intermediate_size": 64})
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def save_classifier(folder, family="bert", limit=64, head="SequenceClassification", **changes):
    torch.manual_seed(0)
    changes.setdefault("id2label", dict(enumerate(LABELS)))
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config(family, **changes))
    model.save_pretrained(folder)
    save_tokenizer(folder, MINILM, model_max_length=limit, model_input_names=["input_ids", "attention_mask"])
    return folder


def save_setfit(folder, head, targets="index", family="bert", pooling="mean", stages=(), **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
    from setfit import SetFitModel

    torch.manual_seed(0)
    body = folder.with_name(folder.name + "-body")
    transformers.AutoModel.from_config(config(family)).save_pretrained(body)
    save_tokenizer(body, MINILM, model_max_length=48)
    sentence = SentenceTransformer(modules=[Transformer(str(body)), Pooling(32, pooling), *stages], device="cpu")
    model = SetFitModel(model_body=sentence, model_head=head, **{"labels": LABELS} | options)
    if not isinstance(head, torch.nn.Module):
        index = np.arange(60) % 3
        y = {
            "index": index,
            "binary": index % 2,
            "gaps": index // 2 * 2,
            "names": np.array(LABELS)[index],
            "multi": np.random.default_rng(0).integers(0, 2, (60, 3)),
        }[targets]
        head.fit(model.encode(texts(60, seed=9)), y)
    model.generate_model_card = lambda: ""  # it asks the Hub about the base model
    model.save_pretrained(folder)
    return model


_FAMILIES = {
    "gpt2": {},
    "llama": {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2},
    "mistral": {"intermediate_size": 64, "num_key_value_heads": 1, "sliding_window": 24},
    "gemma2": {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gptj": {"rotary_dim": 8},
    "bloom": {},
    "t5": {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0, "initializer_factor": 3.0},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.2, "forced_bos_token_id": 5},
}
GENERATORS = list(_FAMILIES)
_FAMILIES |= dict.fromkeys(("qwen2", "qwen3"), _FAMILIES["llama"])


def save_generator(folder, family, words=None, **changes):
    """It has 64 positions, and distilgpt2's tokenizer unless given another."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50257, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"n_positions" if family == "t5" else "max_position_embeddings": 64, "initializer_range": 0.2}
    ids = {"bos_token_id": 50256, "eos_token_id": 50256}
    described = transformers.AutoConfig.for_model(family, **sizes | ids | _FAMILIES[family] | changes)
    auto = transformers.AutoModelForSeq2SeqLM if described.is_encoder_decoder else transformers.AutoModelForCausalLM
    auto.from_config(described).save_pretrained(folder)
    if words:
        words.save_pretrained(folder)
    else:
        save_tokenizer(folder, DISTILGPT2)
    return folder


class Reference:
    """transformers' own generate(), in float32."""

    def __init__(self, folder):
        self.seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if self.seq2seq else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._outputs = {}

    def generate(self, prompt, **parameters):
        """The new ids, and each step's scores."""
        if (key := repr((prompt, parameters))) not in self._outputs:
            ids = torch.tensor([self.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt])
            parameters |= {"return_dict_in_generate": True, "output_scores": True}
            output = self.model.generate(ids, attention_mask=torch.ones_like(ids), **parameters)
            new = output.sequences[0, 1 if self.seq2seq else ids.shape[1] :].tolist()
            self._outputs[key] = new, [step[0].topk(2).values for step in output.scores]
        return self._outputs[key]

    def compare(self, prompt, ids, text, **parameters):
        """Returns False if they part where the reference's two best logits tie within rounding."""
        expected, best = self.generate(prompt, **parameters)
        if ids == expected:
            assert text == self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return True
        step = next(step for step, pair in enumerate(zip(ids, expected, strict=True)) if pair[0] != pair[1])
        assert best[step][0] - best[step][1] < 1e-3, (prompt, ids, expected)
        return False


def edit_json(path, **changes):
    """A change to None removes the key."""
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if changes.get(key, 0) is not None}))


def save_entailment(folder):
    """A BART like bart-large-mnli, with its tokenizer."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50265, "d_model": 32, "max_position_embeddings": 64, "init_std": 0.2}
    sizes |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    labels = ["contradiction", "neutral", "entailment"]
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: row for row, label in enumerate(labels)}}
    described = transformers.BartConfig(encoder_ffn_dim=64, decoder_ffn_dim=64, **sizes, **names)
    transformers.BartForSequenceClassification(described).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base", model_max_length=64).save_pretrained(folder)
    return folder
