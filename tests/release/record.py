"""Writes stored/ and recorded.json. With 0.1.0 installed, in the folder above: python -m release.record"""

import json
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from setfit import SetFitModel
from sklearn.linear_model import LogisticRegression

from release import calls, user

MODELS = user.STORED / "models"
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] where is my card the fee late help cafe model ready user system assistant ? . :"
TEMPLATE = "{% for m in messages %}{{ m.role }} : {{ m.content }} . {% endfor %}assistant :"
SIZES = {"vocab_size": len(WORDS.split()), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save(name, head, family="bert", labels=(), **changes):
    torch.manual_seed(0)
    changes |= {"id2label": dict(enumerate(labels))} if labels else {}
    changes |= {"intermediate_size": 32} if family == "bert" else {}
    config = transformers.AutoConfig.for_model(
        family, **SIZES, max_position_embeddings=64, initializer_range=0.5, **changes
    )
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(MODELS / name)
    tokenizer = transformers.BertTokenizer({word: row for row, word in enumerate(WORDS.split())}, model_max_length=64)
    tokenizer.chat_template = TEMPLATE if family == "gpt2" else None
    tokenizer.save_pretrained(MODELS / name)
    return MODELS / name


def save_models(home):
    save("classifier", "ForSequenceClassification", labels=["contradiction", "neutral", "entailment"])
    save("reranker", "ForSequenceClassification", labels=["LABEL_0"])
    save("tagger", "ForTokenClassification", labels=["B-PER", "I-PER", "O"])
    save("reader", "ForQuestionAnswering")
    save("filler", "ForMaskedLM")
    save("generator", "ForCausalLM", "gpt2", bos_token_id=2, eos_token_id=3, tie_word_embeddings=False)
    save("summarizer", "ForSeq2SeqLM", "t5", d_ff=32, d_kv=8, num_decoder_layers=1, decoder_start_token_id=7)
    body = shutil.move(save("body", ""), home)
    sentence = SentenceTransformer(modules=[Transformer(body), Pooling(16, "mean")], device="cpu")
    sentence.save(str(MODELS / "embedder"), create_model_card=False)
    head = LogisticRegression().fit(sentence.encode([calls.A, calls.B, "help"]), [0, 1, 2])
    setfit = SetFitModel(model_body=sentence, model_head=head, labels=["card", "fee", "other"])
    setfit.generate_model_card = lambda: ""
    setfit.save_pretrained(home / "intents")


def package(home):
    def run(model, output, *flags):
        done = user.run(home, "package", model, "-o", output, *flags)
        assert done.returncode == 0, done.stderr

    run("intents", user.STORED / "intents.mar", "--model-version=7", "--max-texts=50", "--threads=1", "--compiled")
    hooked = shutil.copytree(MODELS / "classifier", home / "hooked")
    (hooked / "code").mkdir()
    (hooked / "code/hooks.py").write_text(calls.HOOKS)
    run("hooked", user.STORED / "model.tar.gz")
    run(MODELS / "generator", "settings.mar", *(flag for flag in calls.SETTING_FLAGS if "-dir=" not in flag))
    with zipfile.ZipFile(home / "settings.mar") as zipped:
        (user.STORED / "safeserve.json").write_bytes(zipped.read("model/safeserve.json"))


def record(home):
    recorded = {"replies": {}}
    for model, requests in calls.REQUESTS.items():
        metrics = user.free_port()
        flags = [f"--metrics-port={metrics}"] if model == "intents.mar" else []
        with user.served(home, model, *flags) as port:
            recorded["replies"][model] = [user.send(port, each) for each in requests]
            if flags:
                recorded["keys"] = {name: sorted(user.keys(each)) for name, each in user.reports(home, port).items()}
                time.sleep(2)
                user.send(port, user.STATUS)
                time.sleep(2)
                recorded["metrics"] = user.metric_names(metrics)
    Path(__file__).with_name("recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_models(Path(scratch))
        package(Path(scratch))
        record(Path(scratch))
