"""The tasks' names, which are those of transformers' pipelines."""

from typing import Any

CLASSIFICATION = "text-classification"
ZERO_SHOT = "zero-shot-classification"
RANKING = "text-ranking"
EMBEDDING = "feature-extraction"
SIMILARITY = "sentence-similarity"
TOKEN_CLASSIFICATION = "token-classification"
QUESTION_ANSWERING = "question-answering"
FILL_MASK = "fill-mask"
CAUSAL = "text-generation"
SEQ2SEQ = ("text2text-generation", "summarization", "translation")

NAMES = (
    CLASSIFICATION,
    ZERO_SHOT,
    RANKING,
    EMBEDDING,
    SIMILARITY,
    TOKEN_CLASSIFICATION,
    QUESTION_ANSWERING,
    FILL_MASK,
    CAUSAL,
    *SEQ2SEQ,
)
ALIASES = {
    **dict.fromkeys(("sentiment-analysis", "sequence-classification"), CLASSIFICATION),
    **dict.fromkeys(("sentence-ranking", "rerank"), RANKING),
    **dict.fromkeys(("sentence-embeddings", "embeddings"), EMBEDDING),
    "ner": TOKEN_CLASSIFICATION,
}


def kind(name: str) -> str:
    """The task whose model does this one too."""
    if name.startswith(SEQ2SEQ):
        return SEQ2SEQ[0]
    return {ZERO_SHOT: CLASSIFICATION, RANKING: CLASSIFICATION, SIMILARITY: EMBEDDING}.get(name, name)


def generates(name: str) -> bool:
    return kind(name) in (CAUSAL, SEQ2SEQ[0])


def sample_body(name: str, text: Any) -> dict[str, Any]:
    """A request about this text that such a model answers."""
    if name == QUESTION_ANSWERING:
        return {"inputs": {"question": "What is it about?", "context": text}}
    if name == ZERO_SHOT:
        return {"inputs": text, "parameters": {"candidate_labels": ["a question", "a complaint"]}}
    return {"inputs": f"{text} [MASK]" if name == FILL_MASK else text}
