"""Small models of real architectures, saved by the real libraries."""

import json
import random

import numpy as np
import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LABELS = ["refund", "card", "other"]
_WORDS = "card refund late policy where my why bank report lost fee transfer please good terrible today ? café 日本"


def texts(count, seed=0, longest=30):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS.split(), k=rng.randint(1, longest))) for _ in range(count)]


def tokenizer(limit=64):
    return transformers.AutoTokenizer.from_pretrained(MINILM, model_max_length=limit)


def config(family="bert", **changes):
    sizes = {"vocab_size": 30522, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 64, "initializer_range": 0.2}  # large weights, so that texts differ
    sizes |= {"distilbert": {"hidden_dim": 64}, "gpt2": {}}.get(family, {"intermediate_size": 64})
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def save_classifier(folder, family="bert", limit=64, **changes):
    torch.manual_seed(0)
    changes.setdefault("id2label", dict(enumerate(LABELS)))
    model = transformers.AutoModelForSequenceClassification.from_config(config(family, **changes))
    model.save_pretrained(folder)
    words = tokenizer(limit)
    words.model_input_names = ["input_ids", "attention_mask"]
    words.init_kwargs["model_input_names"] = words.model_input_names
    words.save_pretrained(folder)
    return folder


def save_setfit(folder, head, targets="index", family="bert", pooling="mean", stages=(), **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
    from setfit import SetFitModel

    torch.manual_seed(0)
    body = folder.with_name(folder.name + "-body")
    transformers.AutoModel.from_config(config(family)).save_pretrained(body)
    tokenizer(48).save_pretrained(body)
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


def edit_json(path, **changes):
    """A change to None removes the key."""
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if changes.get(key, 0) is not None}))
