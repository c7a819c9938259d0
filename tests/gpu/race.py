"""safeserve with its defaults, against sentence-transformers in float16, on a model of MiniLM's size."""

import importlib.util
import statistics
import time

import joblib
import numpy as np
import transformers

from cases import probabilities, serving
from safeserve.engine.device import open_device
from small_models import embed, save_setfit, texts

_LOADS = {"one text": texts(3, 40)[2:], "64 texts of 1 to 120 tokens": texts(64, 120)}


def _peer(folder, place):
    if importlib.util.find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(str(folder), device=str(place)).half()
        return "sentence-transformers", lambda batch: model.encode(batch, batch_size=len(batch))
    body = transformers.AutoModel.from_pretrained(folder).to(place).half()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return "transformers with mean pooling", lambda batch: embed(body, tokenizer, batch)


def run(folder, width=384, layers=6, seconds=8, batch_tokens=0):
    """They take turns. Ours includes the trip to the engine's process, and the head is in both."""
    place = open_device("cuda", 0, str).target
    save_setfit(folder, width=width, layers=layers, positions=128)
    head, (name, encode), figures = joblib.load(folder / "model_head.pkl"), _peer(folder, place), {}
    with serving(folder, any_speed=False, batch_tokens=batch_tokens) as supervisor:
        for load, batch in _LOADS.items():
            encode(batch)
            turns, deadline = [], time.monotonic() + seconds
            while time.monotonic() < deadline:
                started = time.perf_counter()
                theirs = head.predict_proba(encode(batch))
                between = time.perf_counter()
                ours = probabilities(supervisor, batch, len(batch))
                turns.append((between - started, time.perf_counter() - between))
            np.testing.assert_allclose(ours, theirs, atol=0.02)
            figures[load] = {
                "times_as_fast": round(statistics.median(peer / own for peer, own in turns), 2),
                "milliseconds": round(1000 * statistics.median(own for _, own in turns), 2),
            }
        return supervisor.status() | {"figures": {"against": f"{name} in float16"} | figures}
