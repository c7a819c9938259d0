"""`python -m safeserve.tools.comparison.reference VERDICT LIBRARY` reads safeserve's answers, and judges them.

It loads the model as the library's own manual does, and uses none of safeserve's code to run it. Only a
SetFit head is unpickled by our reader, since the library's would run whatever the file names.
"""

import contextlib
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from safeserve.checkpoint import bounds
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.saved_keys import CROSS, DENSE
from safeserve.core.jobs import Completion, Embedding, Entities, LabelScores, MaskCandidates, expect
from safeserve.core.options import ClassifyOptions, EmbedOptions, RankOptions
from safeserve.core.settings import Settings
from safeserve.core.tolerances import LIBRARY
from safeserve.diagnostics.catalogue import describe
from safeserve.engine.stock.libraries import weights_only
from safeserve.engine.tasks.setfit import head_pickle
from safeserve.tools.comparison.compare import Comparison
from safeserve.tools.comparison.samples import NEW_TOKENS, Sample

Judge = Callable[[Sample], str | None]  # says how safeserve's answer differs, if it does


class Limit:
    """safeserve's limit on a text applies to the library too, but only where safeserve has lowered it on purpose."""

    def __init__(self, max_tokens: int, settings: Settings) -> None:
        self._ours, self._most = max_tokens, settings.max_input_tokens or bounds.DEFAULT_LONGEST

    def for_library(self, own: float | None) -> int:
        return self._ours if own is None or own > self._most else int(own)

    def apply(self, sentence_model: Any) -> None:
        for module in sentence_model.modules():
            if hasattr(module, "auto_model"):
                module.max_seq_length = self.for_library(module.max_seq_length)


def judge_all(library: str, checkpoint: Checkpoint, limit: Limit, samples: list[Sample]) -> Comparison:
    found = Comparison(library)
    try:
        with weights_only(checkpoint):
            judge = _load(checkpoint, limit)
    except Exception as error:
        return Comparison(library, skipped=[f"it cannot load the model ({_first_line(error)})"])
    for sample in samples:
        try:
            difference = judge(sample)
        except Exception as error:
            found.skipped.append(f"{sample.name}, which it cannot answer ({_first_line(error)})")
            continue
        if sample.name not in found.compared:
            found.compared.append(sample.name)
        if difference:
            found.differences.append(f"for {sample.name}, {difference}")
    return found


def _first_line(error: Exception) -> str:
    return describe(error).splitlines()[0][:200]


def _load(checkpoint: Checkpoint, limit: Limit) -> Judge:
    if checkpoint.head:
        return _setfit(checkpoint, limit)
    if checkpoint.sentence:
        return _sentence(checkpoint, checkpoint.sentence.kind, limit)
    return _generator(checkpoint) if checkpoint.generates else _pipeline(checkpoint, limit)


def _setfit(checkpoint: Checkpoint, limit: Limit) -> Judge:
    from setfit import SetFitModel

    with head_pickle.in_place_of_joblib(checkpoint.may_unpickle):
        model = SetFitModel.from_pretrained(str(checkpoint.root), device="cpu", trust_remote_code=checkpoint.trusted)
    limit.apply(model.model_body.float())

    def judge(sample: Sample) -> str | None:
        ours = expect(LabelScores, sample.ours)
        if expect(ClassifyOptions, sample.options).top_k == 1:
            return _setfit_label(model, sample.text, ours)
        if not hasattr(model.model_head, "predict_proba"):  # The label is all that it gives.
            return None
        theirs, scores = model.model_head.predict_proba(model.encode([sample.text])), _scores(ours)
        if isinstance(theirs, list):  # one array for each output
            theirs = np.hstack(theirs if len(scores) > len(theirs) else [1 - each[:, :1] for each in theirs])
        return _scores_differ(scores, theirs[0]) if len(theirs[0]) == len(scores) else None

    return judge


def _setfit_label(model: Any, text: Any, ours: LabelScores) -> str | None:
    [theirs] = model.predict([text], as_numpy=True)
    if np.ndim(theirs) == 0:
        regresses = not model.has_differentiable_head and not hasattr(model.model_head, "classes_")
        if regresses:
            return None if model.labels else _scores_differ(_scores(ours), [theirs])
        return _differs("the label", ours.scores[0][0], str(theirs))
    if ours.labels is None or ours.labels == theirs.tolist():
        return None
    names = model.labels or range(len(theirs))
    return _differs("the labels", ours.labels, [str(name) for name, on in zip(names, theirs, strict=False) if on])


def _sentence(checkpoint: Checkpoint, kind: str, limit: Limit) -> Judge:
    import sentence_transformers

    model_class = getattr(sentence_transformers, kind)
    options = {"device": "cpu", "trust_remote_code": checkpoint.trusted, "local_files_only": not checkpoint.trusted}
    known = inspect.signature(model_class.__init__).parameters
    model = model_class(str(checkpoint.root), **{name: value for name, value in options.items() if name in known})
    limit.apply(model.float())

    def of_pair(sample: Sample) -> str | None:
        ours = _scores(expect(LabelScores, sample.ours))
        if isinstance(sample.options, RankOptions):
            return _scores_differ(ours, np.ravel(model.predict([sample.text]))[-1:])
        return _scores_differ(ours, model.predict([sample.text], activation_fn=torch.nn.Identity())[0])

    def of_text(sample: Sample) -> str | None:
        ours, name = expect(Embedding, sample.ours), expect(EmbedOptions, sample.options).prompt_name
        if name is None:
            [theirs] = model.encode([sample.text])
        else:
            [theirs] = getattr(model, f"encode_{name}", model.encode)([sample.text], prompt_name=name)
        if kind == DENSE:
            return _vectors_differ(ours.vector, theirs)
        dense = np.zeros(theirs.shape[0])
        dense[ours.indices] = ours.vector
        return _vectors_differ(dense, theirs.to_dense())

    return of_pair if kind == CROSS else of_text


def _pipeline(checkpoint: Checkpoint, limit: Limit) -> Judge:
    options = {"device": "cpu", "trust_remote_code": checkpoint.trusted}
    pipeline = transformers.pipeline(checkpoint.task, str(checkpoint.body), **options)
    config, tokenizer = pipeline.model.float().config, pipeline.tokenizer
    # The pipeline would run past the model's positions where the tokenizer states no length.
    positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
    tokenizer.model_max_length = limit.for_library(
        None if tokenizer.model_max_length > positions else tokenizer.model_max_length
    )

    def judge(sample: Sample) -> str | None:
        text, ours = sample.text, sample.ours
        if isinstance(ours, Entities):
            tokens = pipeline(text, ignore_labels=[])
            places = _differs(
                "the places", [each["start"] for each in ours.entities], [each["start"] for each in tokens]
            )
            return places or _scores_differ(
                [each["score"] for each in ours.entities], [each["score"] for each in tokens]
            )
        if isinstance(ours, MaskCandidates):
            candidates = pipeline(expect(str, text).replace("[MASK]", tokenizer.mask_token))
            return _scores_differ([each["score"] for each in ours.masks[0]], [each["score"] for each in candidates])
        if isinstance(ours, Embedding):
            return _vectors_differ(ours.vector, pipeline(text, truncation=True)[0])
        given = text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}
        [labels] = pipeline([given], top_k=None, truncation=True)
        # The names may come from index_to_name.json, so they are matched by their rows.
        rows = {label: row for row, label in config.id2label.items()}
        labels.sort(key=lambda each: rows[each["label"]])
        return _scores_differ(_scores(expect(LabelScores, ours)), [each["score"] for each in labels])

    return judge


def _generator(checkpoint: Checkpoint) -> Judge:
    auto_class = transformers.AutoModelForSeq2SeqLM if checkpoint.seq2seq else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(checkpoint.body, trust_remote_code=checkpoint.trusted).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.body, trust_remote_code=checkpoint.trusted)
    options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": NEW_TOKENS}
    if getattr(model.generation_config, "stop_strings", None):
        options["tokenizer"] = tokenizer

    def judge(sample: Sample) -> str | None:
        ours = expect(Completion, sample.ours)
        if ours.warnings:
            raise ValueError(ours.warnings[0])
        ids = tokenizer(
            (getattr(model.config, "prefix", None) or "") + expect(str, sample.text), return_tensors="pt"
        ).input_ids
        steps = model.generate(
            ids, attention_mask=torch.ones_like(ids), output_scores=True, return_dict_in_generate=True, **options
        ).scores
        if len(ours.tokens) > len(steps):
            return _differs("the number of new tokens", len(ours.tokens), len(steps))
        for token, [scores] in zip(ours.tokens, steps, strict=False):
            if token.id != (best := int(scores.argmax())):
                tie = scores[best] - scores[token.id] <= LIBRARY.scores
                return None if tie else _differs("a new token", token.id, best)
        return None

    return judge


def _scores(prediction: LabelScores) -> list[float]:
    return [score for _, score in prediction.scores]


def _differs(what: str, ours: object, theirs: object) -> str | None:
    return None if ours == theirs else f"{what}: {str(ours)[:100]} here, and {str(theirs)[:100]} there"


def _scores_differ(ours: Any, theirs: Any) -> str | None:
    ours, theirs = np.asarray(ours, dtype=float), np.asarray(theirs, dtype=float)
    if ours.shape != theirs.shape:
        return _differs("the number of scores", ours.size, theirs.size)
    errors = np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)
    if (errors <= LIBRARY.scores).all():
        return None
    return _differs("a score", f"{ours[errors.argmax()]:.4g}", f"{theirs[errors.argmax()]:.4g}")


def _vectors_differ(ours: Any, theirs: Any) -> str | None:
    ours, theirs = np.asarray(ours, dtype=float), np.asarray(theirs, dtype=float)
    if ours.shape != theirs.shape:
        return _differs("the shape", ours.shape, theirs.shape)
    distance = np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), 1e-6)
    return None if distance <= LIBRARY.vectors else f"the embedding is off by {distance:.1%}"


if __name__ == "__main__":
    with contextlib.suppress(Exception):  # Loading meets the same error, and reports it.
        importlib.import_module(sys.argv[2].replace("-", "_"))
    model, chosen, max_tokens, answered = pickle.load(sys.stdin.buffer)
    # The long text goes first, because a short one changes BigBird's attention for good.
    answered.sort(key=lambda sample: "long" not in sample.name)
    with torch.no_grad():
        Path(sys.argv[1]).write_bytes(pickle.dumps(judge_all(sys.argv[2], model, Limit(max_tokens, chosen), answered)))
