"""Kinds of saved model that a rebuild of their library can get wrong.

Each case saves a tiny model, and checks its replies. `serve(folder, **settings)` gives a function that posts a body.
"""

import io
import json

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.numpy import save_file
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from setfit import SetFitModel
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier

import models
from sentence_models import VOCABULARY, alone, from_sparse, load, save, static, to_old_layout, transformer

TEXTS = [*models.texts(8), "word " * 300, "Ünïcödé 😀 مرحبا", " Hi there\n"]
PAIRS = [["where is my card", text] for text in TEXTS]
CASES = []


def case(function):
    CASES.append(function)
    return function


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


def save_setfit(folder, modules, head, targets, **options):
    model = SetFitModel(save(folder, modules, **options), head, labels=models.LABELS)
    head.fit(model.encode(models.texts(len(targets), seed=9)), targets)
    model.generate_model_card = lambda: ""
    model.save_pretrained(folder)
    return SetFitModel.from_pretrained(str(folder))


def assert_like_setfit(ask, reference):
    every = ask({"inputs": TEXTS, "return_all_scores": True})
    close([[each["score"] for each in text] for text in every], reference.predict_proba(TEXTS, as_numpy=True))


def trained_pieces(**options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(models.texts(300)), model_writer=written, vocab_size=40, minloglevel=2, **options
    )
    return written.getvalue()


def save_only_sentencepiece(folder):
    transformers.AutoModelForSequenceClassification.from_config(
        models.config("deberta-v2", vocab_size=64, pooler_hidden_size=32)
    ).save_pretrained(folder)
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    (folder / "spm.model").write_bytes(trained_pieces(pad_id=0, bos_id=1, eos_id=2, unk_id=3, **pieces))
    (folder / "tokenizer_config.json").write_text('{"vocab_type": "spm", "model_max_length": 64}')


@case
def multi_label_setfit(folder, serve):
    targets = np.random.default_rng(0).random((60, 3)) < 0.4
    head = OneVsRestClassifier(LogisticRegression(C=10))
    reference = save_setfit(folder, [transformer(folder), Pooling(32)], head, targets.astype(int))
    texts = models.texts(40)
    expected = [list(np.compress(row, models.LABELS)) for row in reference.predict(texts, as_numpy=True)]
    assert {0, 1, 2} <= set(map(len, expected))
    ask = serve(folder)
    assert [each["labels"] for each in ask({"inputs": texts})] == expected
    assert [each[1]["labels"] for each in ask({"inputs": texts, "top_k": 2})] == expected


@case
def setfit_with_three_classes_in_each_output(folder, serve):
    targets = np.random.default_rng(0).integers(0, 3, (60, 3))
    reference = save_setfit(
        folder, [transformer(folder), Pooling(32)], MultiOutputClassifier(LogisticRegression()), targets
    )
    every = serve(folder)({"inputs": TEXTS, "return_all_scores": True})
    assert [text[0]["labels"] for text in every] == reference.predict(TEXTS).tolist()
    assert [each["label"] for each in every[0]][:4] == ["refund=0", "refund=1", "refund=2", "card=0"]
    close([[each["score"] for each in text] for text in every], reference.predict_proba(TEXTS).flatten(1))


@case
def reranker_with_prompts(folder, serve):
    body = transformer(
        folder, head="SequenceClassification", changes={"num_labels": 1}, transformer_task="sequence-classification"
    )
    prompts = {"prompts": {"web": "search the web: ", "mail": "search my mail: "}, "default_prompt_name": "web"}
    reference, ask = save(folder, [body], "CrossEncoder", activation_fn=torch.nn.Tanh(), **prompts), serve(folder)
    assert ask.status["layout"] != "library"
    close(ask({"text_pairs": PAIRS})["scores"], reference.predict(PAIRS))
    close(ask({"text_pairs": PAIRS, "prompt_name": "mail"})["scores"], reference.predict(PAIRS, prompt_name="mail"))
    ranks = ask({"query": PAIRS[0][0], "texts": TEXTS, "raw_scores": True})
    logits = reference.predict(PAIRS, activation_fn=torch.nn.Identity())
    close([each["score"] for each in ranks], logits[[each["index"] for each in ranks]])


@case
def splade(folder, serve):
    body = transformer(folder, head="MaskedLM", transformer_task="fill-mask")
    reference, ask = save(folder, [body, SpladePooling()], "SparseEncoder", max_active_dims=200), serve(folder)
    assert (ask.status["task"], ask.status["layout"]) == ("feature-extraction", "padded")
    expected = reference.encode(TEXTS)
    close(from_sparse(ask({"inputs": TEXTS})), expected.to_dense())
    [[first, *_]] = ask({"inputs": TEXTS[0]})
    assert first.keys() == {"index", "value"}
    close(ask({"source_sentence": TEXTS[0], "sentences": TEXTS}), reference.similarity(expected[0], expected)[0])
    assert "sparse" in ask({"input": "a"}, 400)["message"]


@case
def big_bird_with_sparse_attention(folder, serve):
    sizes = {"max_position_embeddings": 1024, "block_size": 16, "num_random_blocks": 2, "pad_token_id": 0}
    models.save_classifier(folder, "big_bird", limit=1024, **sizes)
    texts, ask = ["my card", " ".join(models.texts(60))[:2800], "late fee", " ".join(models.texts(20))], serve(folder)
    expected = []
    for text in texts:
        fresh = transformers.pipeline("text-classification", str(folder), function_to_apply="none", top_k=None)
        expected.append([each["score"] for each in fresh([text])[0]])
    for _ in range(2):
        found = ask({"inputs": texts, "top_k": None, "function_to_apply": "none"})
        close([[each["score"] for each in text] for text in found], expected)


@case
def chat_whose_turn_ends_with_another_token(folder, serve):
    words = transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2)
    words.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    words.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% if brief %} in short,{% endif %}{% endif %}"
    )
    models.save_generator(folder, "llama", words, vocab_size=50258)
    chat, end = [{"role": "user", "content": "Hi"}], words.convert_tokens_to_ids("<|end|>")
    ids, _ = models.Reference(folder).generate(
        words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False), max_new_tokens=8
    )
    # Now the model ends its turn where it would have written its fourth token.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[[end, ids[3]]] = model.lm_head.weight.data[[ids[3], end]]
    model.save_pretrained(folder)
    ask = serve(folder)

    def reply(**more):
        [choice] = ask({"messages": chat, "max_tokens": 8} | more)["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    assert reply() == (words.decode(ids[:3]), "stop")
    assert reply(stop_token_ids=[ids[1]])[0] in (words.decode(ids[:1]), words.decode(ids[:2]))
    brief = words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, brief=True)
    expected, _ = models.Reference(folder).generate(brief, max_new_tokens=8, eos_token_id=end)
    assert reply(chat_template_kwargs={"brief": True})[0] == words.decode(expected, skip_special_tokens=True)
    for name in ("breif", "chat_template", "messages"):
        assert name in ask({"messages": chat, "chat_template_kwargs": {name: "x"}}, 400)["message"]


@case
def old_layout_keeps_outer_spaces_and_special_tokens(folder, serve):
    words = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    save(folder, [transformer(folder, "roberta", words=words, changes={"vocab_size": len(words)}), Pooling(32)])
    to_old_layout(folder, do_lower_case=True)
    texts = ["Hi there\n", "Hi there", "  ΟΔΟΣ", "a <pad> b <MASK>"]
    found = serve(folder)({"inputs": texts})
    close(found, load(folder).encode(texts))
    assert not np.allclose(found[0], found[1], atol=0.01)


@case
def long_context_embedder(folder, serve):
    sizes = {"max_position_embeddings": 32768, "num_key_value_heads": 1, "head_dim": 16}
    modules = [transformer(folder, "qwen3", words=models.tokenizer(32768), changes=sizes), Pooling(32, "lasttoken")]
    reference, ask = save(folder, [*modules, Normalize()]), serve(folder)
    assert ask.status["max_tokens"] == 8192
    assert ask.status["layout"] != "library"
    assert "max_input_tokens" in ask.status["warnings"][0]
    texts = ["my card", " ".join(models.texts(100)), "late fee", " ".join(models.texts(600))]
    reference.max_seq_length = 8192
    close(ask({"inputs": texts}), alone(reference.encode, texts))
    assert "the limit is 8,192" in ask({"inputs": texts[3], "truncate": False}, 400)["message"]


@case
def t5_encoder(folder, serve):
    reference = save(folder, [transformer(folder, "t5"), Pooling(32), Dense(32, 8), Normalize()])
    ask = serve(folder)
    assert ask.status["layout"] == "padded"
    close(ask({"inputs": TEXTS}), reference.encode(TEXTS))


@case
def setfit_on_a_t5_encoder(folder, serve):
    reference = save_setfit(
        folder, [transformer(folder, "t5"), Pooling(32)], LogisticRegression(), np.arange(60) % 3, truncate_dim=16
    )
    assert_like_setfit(serve(folder), reference)


@case
def sentencepiece_without_a_tokenizer_json(folder, serve):
    save_only_sentencepiece(folder)
    expected = transformers.pipeline("text-classification", str(folder), truncation=True)(TEXTS)
    close([each["score"] for each in serve(folder)({"inputs": TEXTS})], [each["score"] for each in expected])


@case
def reranker_on_a_causal_model(folder, serve):
    words = models.tokenizer(60)
    words.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}relevant:"
    changes = {"num_key_value_heads": 1, "head_dim": 16}
    body = transformer(folder, "qwen3", "CausalLM", words, changes, transformer_task="text-generation")
    reference, ask = save(folder, [body, LogitScore(2748, 2053)], "CrossEncoder"), serve(folder)
    assert ask.status["layout"] != "library"
    close(ask({"text_pairs": PAIRS})["scores"], alone(reference.predict, PAIRS))
    ranks = ask({"query": PAIRS[0][0], "texts": TEXTS})
    assert [each["index"] for each in ranks if "truncated" in each] == [TEXTS.index("word " * 300)]
    assert "pair" in ask({"inputs": "a"}, 400)["message"]


@case
def reranker_with_a_head_of_modules(folder, serve):
    last = Dense(16, 1, activation_function=None, module_output_name="scores")
    reference = save(
        folder, [transformer(folder), Pooling(32, "cls"), Dense(32, 16), LayerNorm(16), last], "CrossEncoder"
    )
    close(serve(folder)({"text_pairs": PAIRS})["scores"], reference.predict(PAIRS))


@case
def static_embeddings(folder, serve):
    reference, ask = save(folder, [static(), Normalize()], prompts={"query": "find: "}), serve(folder)
    assert ask.status["layout"] == "packed"
    texts = [*TEXTS, "", " ".join(models.texts(900))]
    close(ask({"inputs": texts}), reference.encode(texts))
    close(ask({"inputs": texts, "prompt_name": "query"}), reference.encode_query(texts))


@case
def setfit_on_model2vec(folder, serve):
    save_setfit(folder, [static()], LogisticRegression(), np.arange(60) % 3)
    random = np.random.default_rng(1)
    tensors = {"embeddings": random.normal(size=(100, 32)).astype("f"), "weights": random.random(VOCABULARY, "f")}
    save_file(tensors | {"mapping": random.integers(0, 100, VOCABULARY)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "model2vec", "architectures": ["StaticModel"]}')
    assert_like_setfit(serve(folder), SetFitModel.from_pretrained(str(folder)))


def save_translator(folder, family):
    """Returns the codes of English, French and German."""
    folder.mkdir()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=(trained := trained_pieces()))
    names = ["<s>", "<pad>", "</s>", "<unk>", *map(pieces.id_to_piece, range(3, len(pieces)))]
    if family == "m2m":
        (folder / "sentencepiece.bpe.model").write_bytes(trained)
        (folder / "vocab.json").write_text(json.dumps({name: row for row, name in enumerate(names)}))
        words = transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model"))
        codes = "en", "fr", "de"
    elif family == "nllb":
        codes = "eng_Latn", "fra_Latn", "deu_Latn"
        words = transformers.NllbTokenizer(
            {name: row for row, name in enumerate(names)}, [], extra_special_tokens=list(codes)
        )
    else:
        words, codes = transformers.MBart50Tokenizer([(name, -1.0) for name in names]), ("en_XX", "fr_XX", "de_DE")
    sizes = {"vocab_size": 200, "d_model": 32, "max_position_embeddings": 64, "init_std": 1.0}
    sizes |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_start_token_id": 2, "scale_embedding": False}
    torch.manual_seed(0)
    described = transformers.AutoConfig.for_model("mbart" if family == "mbart" else "m2m_100", **sizes)
    transformers.AutoModelForSeq2SeqLM.from_config(described).save_pretrained(folder)
    words.save_pretrained(folder)
    return codes


def assert_translates(folder, serve, family):
    english, french, german = save_translator(folder, family)
    reference = models.Reference(folder)
    ask = serve(folder, task=f"translation_{english}_to_{french}" if family == "nllb" else "translation_en_to_fr")

    def language_id(code):
        return reference.tokenizer.convert_tokens_to_ids(f"__{code}__" if family == "m2m" else code)

    def expected(source, target):
        reference.tokenizer.src_lang = source
        ids = reference.tokenizer("card").input_ids  # so short that the language's token counts
        return reference.generate(ids, max_new_tokens=6, forced_bos_token_id=language_id(target))[0]

    def found(**parameters):
        [reply] = ask({"inputs": "card", "max_new_tokens": 6, "details": True, **parameters})
        return [token["id"] for token in reply["details"]["tokens"]]

    assert found(src_lang=german, tgt_lang=english) == expected(german, english)
    assert found() == expected(english, french) != expected(german, french)
    assert found(forced_bos_token_id=language_id(german)) == expected(english, german)
    assert "language codes" in ask({"inputs": "a", "tgt_lang": "xx"}, 400)["message"]
    assert "below 200" in ask({"inputs": "a", "forced_bos_token_id": 200}, 400)["message"]


@case
def m2m_100(folder, serve):
    assert_translates(folder, serve, "m2m")


@case
def nllb(folder, serve):
    assert_translates(folder, serve, "nllb")


@case
def mbart(folder, serve):
    assert_translates(folder, serve, "mbart")


@case
def half_of_an_aspect_based_setfit(folder, serve):
    reference = save_setfit(folder, [transformer(folder), Pooling(32)], LogisticRegression(), np.arange(60) % 3)
    models.edit_json(folder / "config_setfit.json", span_context=3, spacy_model="en_core_web_lg")
    ask = serve(folder)
    assert "It reads `span:sentence`, where the span is an aspect with 3 words" in ask.status["warnings"][0]
    assert_like_setfit(ask, reference)


each_case = pytest.mark.parametrize("check", CASES, ids=lambda function: function.__name__)
